package main

import (
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/payq/payq"
)

func TestAdminPagesAreServedOnlyWithTheToken(t *testing.T) {
	payments, captures := newQueue(t, payq.Config{}), newQueue(t, payq.Config{})
	serve := func(token, password string) client {
		handler, err := withAdmin(newAPI(payments, captures, 0), payments, captures, token)
		require.NoError(t, err)
		server := httptest.NewServer(handler)
		t.Cleanup(server.Close)
		return client{t, strings.Replace(server.URL, "//", "//me:"+password+"@", 1)}
	}
	for _, page := range []string{"/admin/", "/admin/payments/", "/admin/captures/dead"} {
		require.Equal(t, http.StatusNotFound, serve("", "").do(http.MethodGet, page, "", "").status)
		require.Equal(t, http.StatusUnauthorized, serve("s3cret", "guess").do(http.MethodGet, page, "", "").status)
		require.Equal(t, http.StatusOK, serve("s3cret", "s3cret").do(http.MethodGet, page, "", "").status)
	}

	c := serve("s3cret", "s3cret")
	require.Equal(t, http.StatusAccepted, c.post("order-1", goodOrder).status)
	m, err := payments.TryReceive(t.Context())
	require.NoError(t, err)
	require.NoError(t, payments.Reject(t.Context(), m.ID, m.Receipt, "timeout"))
	require.Equal(t, http.StatusOK, c.do(http.MethodPost, "/admin/payments/api/resolve", "", `{"id":"order-1","result":"ch_7"}`).status)
	require.Equal(t, "ch_7", c.post("order-1", goodOrder).Charge)
}
