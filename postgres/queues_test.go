package postgres

import (
	"errors"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/payq/payq"
)

func TestQueuesListsNamesInByteOrderAndCreatesNothing(t *testing.T) {
	t.Parallel()
	ctx, s := t.Context(), newSite(t)
	names, err := Queues(ctx, s.admin, s.schema)
	require.NoError(t, err)
	require.Empty(t, names)

	for _, name := range []string{"b", "é", "", `"a", {b}`, "NULL", "b"} {
		s.openOn(s.admin, Config{Name: name})
	}
	names, err = Queues(ctx, s.admin, s.schema)
	require.NoError(t, err)
	require.Equal(t, []string{`"a", {b}`, "NULL", "b", "default", "é"}, names)

	missing := s.schema + " typo"
	require.ErrorIs(t, errorOf(Queues(ctx, s.admin, missing)), errors.ErrUnsupported)
	require.Zero(t, s.count("SELECT count(*) FROM pg_namespace WHERE nspname = $1", missing))
	require.ErrorIs(t, errorOf(Queues(ctx, nil, s.schema)), payq.ErrInvalid)
	require.ErrorIs(t, errorOf(Queues(ctx, s.admin, "pg_catalog")), payq.ErrInvalid)
}
