-- payq schema, version 6: results, schedules and pauses. Also, stalled clients delay
-- nobody, refusals wait for the standby, and leases and dead letters have indexes.
--
-- Programs of version 5 keep working, during this migration and after it. The files in
-- ../schema explain each function.

-- Migrate builds these two beforehand with CREATE INDEX CONCURRENTLY, and on a large
-- table another tool should do the same. IF NOT EXISTS alone would still lock the table.
DO $$
BEGIN
    IF (SELECT count(*) FROM pg_index WHERE indisvalid
            AND indexrelid IN (to_regclass('payq_payments_leased'), to_regclass('payq_payments_dead'))) < 2 THEN
        DROP INDEX IF EXISTS payq_payments_leased, payq_payments_dead;
        CREATE INDEX IF NOT EXISTS payq_payments_leased ON payq_payments (queue, seq, due_at) WHERE token IS NOT NULL;
        CREATE INDEX IF NOT EXISTS payq_payments_dead ON payq_payments (queue, seq, due_at) WHERE phase = 'dead';
    END IF;
END $$;

-- This blocks neither reads nor writes, and rewrites nothing.
ALTER TABLE payq_payments SET (fillfactor = 45);

CREATE TYPE payq_outcome AS (
    amount bigint, deliveries bigint, submitted_at timestamptz, finished_at timestamptz, currency text, grp text, result bytea
);

CREATE TYPE payq_status_v6 AS (
    seq bigint, id text, amount bigint, currency text, grp text, priority smallint, delay_ns bigint,
    body bytea, headers bytea, deliveries bigint,
    state text,
    lapsed boolean, -- in flight, and past its deadline
    delivered boolean, submitted_at timestamptz, visible_at timestamptz, died_at timestamptz, owner text, reason bytea,
    not_before timestamptz, result bytea, finished_at timestamptz
);

CREATE OR REPLACE FUNCTION payq_pin(VARIADIC _functions regproc[]) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    _function regprocedure;
BEGIN
    FOREACH _function IN ARRAY _functions LOOP
        EXECUTE format('ALTER ROUTINE %s SET search_path = %I, pg_temp SET plan_cache_mode = force_generic_plan '
            'SET enable_seqscan = off SET enable_bitmapscan = off SET enable_sort = off SET jit = off '
            'SET enable_incremental_sort = off',
            _function, current_schema());
    END LOOP;
END $$;

CREATE FUNCTION payq_await_standby(_queue bigint) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    IF current_setting('synchronous_standby_names') <> '' THEN
        INSERT INTO payq_tallies (queue, finished) VALUES (_queue, 0);
    END IF;
END $$;

CREATE FUNCTION payq_describe_v6(_p payq_payments, _now timestamptz) RETURNS payq_status_v6 LANGUAGE plpgsql AS $$
DECLARE
    _leased boolean := _p.token IS NOT NULL;
BEGIN
    RETURN ROW(_p.seq, _p.id, _p.amount, _p.currency, _p.grp, _p.priority, _p.delay_ns,
        _p.body, _p.headers, _p.deliveries,
        payq_state(_p.phase, _p.due_at, _now), _leased AND _p.due_at <= _now,
        _p.turn <> _p.seq, _p.submitted_at,
        CASE WHEN _leased OR (_p.phase <> 'dead' AND _p.due_at > _now) THEN _p.due_at END,
        CASE WHEN _p.phase = 'dead' THEN _p.due_at END,
        CASE WHEN _leased THEN _p.owner ELSE '' END, _p.reason, _p.not_before, NULL, NULL)::payq_status_v6;
END $$;

CREATE FUNCTION payq_lookup_v6(_queue bigint, _id text) RETURNS SETOF payq_status_v6 LANGUAGE plpgsql AS $$
DECLARE
    _found record;
    _kept  payq_outcome;
BEGIN
    PERFORM payq_require_primary();
    SELECT i.canceled, i.forget_at, i.outcome,
        (SELECT p FROM payq_payments p WHERE p.queue = _queue AND p.seq = i.seq) AS payment
    INTO _found FROM payq_ids i WHERE i.queue = _queue AND i.id = _id;
    IF NOT FOUND OR _found.forget_at <= clock_timestamp() THEN
        RETURN;
    ELSIF _found.payment IS NULL THEN
        _kept := coalesce(_found.outcome, ROW(0, 0, NULL, NULL, '', '', NULL)::payq_outcome);
        RETURN NEXT ROW(0, _id, _kept.amount, _kept.currency, _kept.grp, 0, 0, '', '', _kept.deliveries,
            CASE WHEN _found.canceled THEN 'canceled' ELSE 'completed' END, false, false, _kept.submitted_at,
            NULL, NULL, '', '', NULL, _kept.result, _kept.finished_at)::payq_status_v6;
    ELSE
        RETURN NEXT payq_describe_v6(_found.payment, clock_timestamp());
    END IF;
END $$;

CREATE FUNCTION payq_lookup_many(_queue bigint, _ids text[]) RETURNS SETOF payq_status_v6 LANGUAGE plpgsql AS $$
BEGIN
    RETURN QUERY SELECT s.* FROM unnest(_ids) wanted, payq_lookup_v6(_queue, wanted) s;
END $$;

CREATE FUNCTION payq_ended(_queue bigint, _seqs bigint[]) RETURNS bigint[] LANGUAGE plpgsql AS $$
DECLARE
    _now timestamptz := clock_timestamp();
BEGIN
    PERFORM payq_require_primary();
    RETURN ARRAY(
        SELECT wanted FROM unnest(_seqs) wanted
        WHERE coalesce((
            SELECT phase = 'dead' OR (phase = 'last_lease' AND due_at <= _now)
            FROM payq_payments WHERE queue = _queue AND seq = wanted), true));
END $$;

CREATE FUNCTION payq_list_v6(_queue bigint, _state text, _after bigint, _last bigint, _limit bigint)
RETURNS SETOF payq_status_v6 LANGUAGE plpgsql AS $$
DECLARE
    _now timestamptz := clock_timestamp();
    _p   payq_payments;
BEGIN
    PERFORM payq_require_primary();
    -- Only one branch runs. The first two read an index that leaves out the backlog.
    FOR _p IN
        (SELECT * FROM payq_payments
         WHERE _state = 'in_flight' AND queue = _queue AND seq > _after AND seq <= _last AND token IS NOT NULL
         ORDER BY seq, due_at LIMIT _limit)
        UNION ALL
        (SELECT * FROM payq_payments
         WHERE _state = 'dead' AND queue = _queue AND seq > _after AND seq <= _last AND phase = 'dead'
         ORDER BY seq, due_at LIMIT _limit)
        UNION ALL
        (SELECT * FROM payq_payments
         WHERE _state NOT IN ('in_flight', 'dead') AND queue = _queue AND seq > _after AND seq <= _last
             AND payq_state(phase, due_at, _now) = _state
         ORDER BY seq LIMIT _limit)
    LOOP
        RETURN NEXT payq_describe_v6(_p, _now);
    END LOOP;
END $$;

CREATE FUNCTION payq_list_group(_queue bigint, _group text, _after bigint, _last bigint, _limit bigint)
RETURNS SETOF payq_status_v6 LANGUAGE plpgsql AS $$
DECLARE
    _now timestamptz := clock_timestamp();
    _p   payq_payments;
BEGIN
    PERFORM payq_require_primary();
    FOR _p IN
        (SELECT * FROM payq_payments
         WHERE queue = _queue AND seq = (SELECT head FROM payq_groups WHERE queue = _queue AND grp = _group AND head > _after))
        UNION ALL
        (SELECT * FROM payq_payments
         WHERE queue = _queue AND phase = 'blocked' AND (grp, seq) > (_group, _after) AND grp <= _group
         ORDER BY grp, seq LIMIT _limit)
        LIMIT _limit
    LOOP
        EXIT WHEN _p.seq > _last;
        RETURN NEXT payq_describe_v6(_p, _now);
    END LOOP;
END $$;

CREATE FUNCTION payq_stats_v6(_queue bigint)
RETURNS TABLE (ready bigint, delayed bigint, blocked bigint, in_flight bigint, dead bigint,
    remembered bigint, oldest_ready_us bigint, lapsed boolean, paused_until timestamptz) LANGUAGE plpgsql AS $$
BEGIN
    RETURN QUERY SELECT s.*, (SELECT q.paused_until FROM payq_queues q WHERE q.queue = _queue AND q.paused_until > clock_timestamp())
    FROM payq_stats(_queue) s;
END $$;

CREATE FUNCTION payq_submit_v6(_queue bigint, _ids text[], _fingerprints bigint[], _amounts bigint[],
    _currencies text[], _groups text[], _priorities smallint[], _delays_ns bigint[], _bodies bytea[],
    _headers bytea[], _skipped text[], _linked boolean, _not_before timestamptz[], _expect_new boolean,
    OUT accepted boolean, OUT known_ids text[], OUT known_fingerprints bigint[], OUT xid bigint, OUT canceled_ids text[])
LANGUAGE plpgsql AS $$
DECLARE
    _seqs       bigint[]; -- null for a payment that is passed over
    _heads      bigint[];
    _new_groups bigint := 0;
    _claimed    bigint;
    _now        timestamptz;
BEGIN
    IF '' <> ANY (_groups) THEN
        WITH locked AS (
            INSERT INTO payq_groups AS g (queue, grp)
            SELECT DISTINCT _queue, grp COLLATE "C" FROM unnest(_groups) grp WHERE grp <> '' ORDER BY 2
            ON CONFLICT (queue, grp) DO UPDATE SET head = g.head
            RETURNING head
        )
        SELECT count(*) INTO _new_groups FROM locked WHERE head IS NULL;
    END IF;

    _seqs := ARRAY(SELECT nextval('payq_seq') FROM generate_series(1, cardinality(_ids)));
    -- ON CONFLICT searches the index twice for each id, and writes one more WAL record.
    IF _expect_new THEN
        BEGIN
            INSERT INTO payq_ids (queue, id, seq, fingerprint)
            SELECT _queue, unnest(_ids) COLLATE "C", unnest(_seqs), unnest(_fingerprints) ORDER BY 2;
            GET DIAGNOSTICS _claimed = ROW_COUNT;
        EXCEPTION WHEN unique_violation THEN
            NULL;
        END;
    END IF;
    IF _claimed IS NULL THEN
        INSERT INTO payq_ids (queue, id, seq, fingerprint)
        SELECT _queue, unnest(_ids) COLLATE "C", unnest(_seqs), unnest(_fingerprints) ORDER BY 2
        ON CONFLICT DO NOTHING;
        GET DIAGNOSTICS _claimed = ROW_COUNT;
    END IF;

    accepted := true;
    IF _claimed < cardinality(_ids) OR cardinality(_skipped) > 0 THEN
        SELECT * INTO accepted, known_ids, known_fingerprints, _seqs
        FROM payq_sort_repeats(_queue, _ids || _skipped, _fingerprints, _seqs, _linked);
        canceled_ids := ARRAY(
            SELECT known FROM unnest(known_ids) known WHERE (SELECT canceled FROM payq_ids WHERE queue = _queue AND id = known));
    END IF;

    IF _new_groups > 0 THEN
        WITH oldest AS MATERIALIZED (
            SELECT g.ctid AS place, item.seq
            FROM (SELECT grp, min(seq) AS seq FROM unnest(_groups, _seqs) item (grp, seq) GROUP BY grp) item,
                LATERAL (SELECT ctid, head FROM payq_groups WHERE queue = _queue AND grp = item.grp OFFSET 0) g
            WHERE g.head IS NULL
        ), unused AS (
            DELETE FROM payq_groups WHERE ctid = ANY (ARRAY(SELECT place FROM oldest WHERE seq IS NULL))
        ), begun AS (
            UPDATE payq_groups g SET head = oldest.seq FROM oldest WHERE g.ctid = oldest.place AND oldest.seq IS NOT NULL
            RETURNING g.head
        )
        SELECT array_agg(head) INTO _heads FROM begun;
    END IF;

    _now := clock_timestamp();
    INSERT INTO payq_payments (queue, seq, id, amount, currency, grp, priority, delay_ns, body, headers, not_before,
        turn, submitted_at, due_at, phase)
    SELECT _queue, item.*, seq, _now, greatest(_now + (delay_ns + 999) / 1000 * interval '1 microsecond', not_before),
        CASE WHEN grp = '' OR seq IN (SELECT unnest(_heads)) THEN 'waiting' ELSE 'blocked' END
    FROM (SELECT unnest(_seqs), unnest(_ids), unnest(_amounts), unnest(_currencies), unnest(_groups), unnest(_priorities),
            unnest(_delays_ns), unnest(_bodies), unnest(_headers), unnest(_not_before))
        item (seq, id, amount, currency, grp, priority, delay_ns, body, headers, not_before)
    WHERE seq IS NOT NULL;
    IF FOUND AND (_heads IS NOT NULL OR '' = ANY (_groups)) THEN
        xid := pg_current_xact_id()::text::bigint;
    END IF;
END $$;

CREATE FUNCTION payq_exclude_receives(_queue bigint) RETURNS void LANGUAGE plpgsql SET lock_timeout = '250ms' AS $$
BEGIN
    PERFORM pg_advisory_xact_lock(payq_expiry_lock(_queue));
EXCEPTION WHEN lock_not_available THEN
    NULL;
END $$;

CREATE FUNCTION payq_token_lock(_token bytea) RETURNS bigint LANGUAGE sql IMMUTABLE AS $$
    SELECT hashtextextended(encode(_token, 'hex'), 0)
$$;

CREATE FUNCTION payq_floors_in_force(_paused_until timestamptz, _imported_at timestamptz, _floors timestamptz[], _now timestamptz)
RETURNS timestamptz[] LANGUAGE sql STABLE AS $$
    SELECT CASE
        WHEN _paused_until > _now THEN '{infinity, infinity, infinity}'
        WHEN _imported_at > _now - interval '30 s' THEN NULL
        ELSE _floors
    END
$$;

CREATE FUNCTION payq_take_v6(_queue bigint, _limit bigint, _group text, _lease_us bigint, _owner text,
    _max_deliveries bigint, _token bytea, _floors timestamptz[])
RETURNS TABLE (seq bigint, id text, amount bigint, currency text, grp text, priority smallint, delay_ns bigint,
    body bytea, headers bytea, deliveries bigint,
    generation bigint, lapsed boolean, redelivered boolean, submitted_at timestamptz, not_before timestamptz)
LANGUAGE plpgsql AS $$
DECLARE
    _now    timestamptz;
    _places tid[];
    _lapsed boolean[];
    _seen   boolean[];
BEGIN
    PERFORM pg_advisory_xact_lock(payq_token_lock(_token)), pg_advisory_xact_lock_shared(payq_expiry_lock(_queue));
    _now := clock_timestamp();
    -- The pause is read in the same snapshot as the payments, and before any is locked.
    IF _group = '' THEN
        -- Rows are locked as the outer LIMIT asks for them, and this statement runs once.
        SELECT array_agg(due.ctid), array_agg(due.lapsed), array_agg(due.seen) INTO _places, _lapsed, _seen
        FROM (
            SELECT due.* FROM (VALUES (1), (0), (-1)) lanes (lane), LATERAL (
                SELECT p.ctid, p.token IS NOT NULL AS lapsed, p.turn <> p.seq AS seen FROM payq_payments p
                WHERE p.queue = _queue AND p.priority = lane AND p.phase IN ('waiting', 'leased') AND p.due_at <= _now
                    AND p.due_at >= coalesce(
                        (SELECT payq_floors_in_force(paused_until, imported_at, _floors, _now) FROM payq_queues WHERE queue = _queue)[lane + 2],
                        '-infinity')
                ORDER BY p.due_at, p.turn LIMIT _limit FOR UPDATE SKIP LOCKED) due
            LIMIT _limit) due;
    ELSE
        -- The CASE keeps the planner from payq_payments_due.
        SELECT ARRAY[p.ctid], ARRAY[p.token IS NOT NULL], ARRAY[p.turn <> p.seq] INTO _places, _lapsed, _seen
        FROM payq_payments p
        WHERE p.queue = _queue AND p.seq = (SELECT g.head FROM payq_groups g WHERE g.queue = _queue AND g.grp = _group)
            AND CASE WHEN p.phase IN ('waiting', 'leased') THEN p.due_at <= _now END
            AND NOT EXISTS (SELECT FROM payq_queues WHERE queue = _queue AND paused_until > _now)
        FOR UPDATE OF p SKIP LOCKED;
    END IF;
    IF _places IS NULL THEN
        RETURN;
    END IF;

    _now := clock_timestamp();
    RETURN QUERY
    UPDATE payq_payments p SET
        phase = CASE WHEN _max_deliveries BETWEEN 1 AND p.deliveries + 1 THEN 'last_lease' ELSE 'leased' END,
        due_at = _now + _lease_us * interval '1 microsecond',
        deliveries = p.deliveries + 1, turn = nextval('payq_seq'), token = _token, owner = _owner,
        reason = CASE WHEN due.lapsed THEN 'lease expired' ELSE p.reason END
    FROM (SELECT unnest(_places), unnest(_lapsed), unnest(_seen)) due (place, lapsed, seen) WHERE p.ctid = due.place
    RETURNING p.seq, p.id, p.amount, p.currency, p.grp, p.priority, p.delay_ns, p.body, p.headers, p.deliveries,
        p.turn, due.lapsed, due.seen, p.submitted_at, p.not_before;
END $$;

CREATE FUNCTION payq_undo_leases(_queue bigint, _tokens bytea[], _generations bigint[]) RETURNS boolean LANGUAGE plpgsql AS $$
DECLARE
    _places tid[];
BEGIN
    PERFORM pg_advisory_xact_lock(key) FROM (SELECT DISTINCT payq_token_lock(unnest(_tokens)) AS key ORDER BY 1) keys;
    _places := ARRAY(
        SELECT p.ctid FROM payq_payments p
        WHERE p.queue = _queue AND p.token IS NOT NULL AND p.token = ANY (_tokens) AND (
            SELECT bool_or(lost.token = p.token AND lost.generation IN (0, p.turn))
            FROM unnest(_tokens, _generations) lost (token, generation))
        ORDER BY p.seq, p.due_at FOR UPDATE OF p SKIP LOCKED);
    PERFORM payq_await_standby(_queue);
    UPDATE payq_payments SET phase = 'waiting', due_at = clock_timestamp(), token = NULL, deliveries = deliveries - 1
    WHERE ctid = ANY (_places);
    RETURN FOUND;
END $$;

CREATE OR REPLACE FUNCTION payq_expire(_queue bigint, _after bigint, _last bigint, _limit bigint,
    OUT expired bigint, OUT died bigint, OUT resume bigint) LANGUAGE plpgsql AS $$
DECLARE
    _now    timestamptz := clock_timestamp();
    _seqs   bigint[];
    _places tid[];
BEGIN
    _seqs := ARRAY(
        SELECT seq FROM payq_payments
        WHERE queue = _queue AND seq > _after AND seq <= _last AND token IS NOT NULL AND due_at <= _now
        ORDER BY seq, due_at LIMIT _limit);
    resume := _seqs[_limit];
    IF cardinality(_seqs) > 0 THEN
        PERFORM payq_exclude_receives(_queue);
    END IF;
    _places := ARRAY(
        SELECT p.ctid FROM unnest(_seqs) wanted, LATERAL (
            SELECT ctid FROM payq_payments WHERE queue = _queue AND seq = wanted AND token IS NOT NULL AND due_at <= _now
            FOR UPDATE SKIP LOCKED) p);
    WITH ended AS (
        UPDATE payq_payments
        SET phase = CASE phase WHEN 'leased' THEN 'waiting' ELSE 'dead' END, token = NULL, reason = 'lease expired'
        WHERE ctid = ANY (_places)
        RETURNING phase
    )
    SELECT count(*), count(*) FILTER (WHERE phase = 'dead') INTO expired, died FROM ended;
END $$;

CREATE OR REPLACE FUNCTION payq_ack(_queue bigint, _ids text[], _seqs bigint[], _generations bigint[], _tokens bytea[],
    _retention_us bigint, OUT acked bigint[], OUT advanced boolean) LANGUAGE plpgsql AS $$
DECLARE
    _now    timestamptz := clock_timestamp();
    _groups text[];
    _places tid[];
    _live   bigint;
BEGIN
    advanced := false;
    -- A first look takes no lock, so that a stale receipt waits for nobody.
    SELECT array_agg(live.n), array_agg(live.ctid), array_agg(live.grp) FILTER (WHERE live.grp <> '')
    INTO acked, _places, _groups
    FROM (
        SELECT DISTINCT ON (r.seq) r.n, p.*
        FROM (SELECT unnest(_ids), unnest(_seqs), unnest(_generations), unnest(_tokens), generate_series(1, cardinality(_ids)))
            r (id, seq, generation, token, n), LATERAL (
            SELECT ctid, grp FROM payq_payments
            WHERE queue = _queue AND seq = r.seq AND id = r.id AND turn = r.generation AND token = r.token AND due_at > _now
            OFFSET 0) p
        ORDER BY r.seq, r.n) live;

    -- In the usual case the DELETE serves as the payments' lock, which saves a WAL record
    -- for each. If a lease has changed or run out since the first look, it is undone.
    IF acked IS NOT NULL AND _groups IS NULL AND _retention_us = 0 THEN
        BEGIN
            WITH gone AS (
                DELETE FROM payq_payments p USING (SELECT unnest(acked), unnest(_places)) item (n, place) WHERE p.ctid = item.place
                RETURNING p.turn = _generations[item.n] AND p.token IS NOT NULL AND p.due_at > clock_timestamp() AS live
            )
            INSERT INTO payq_tallies (queue, finished) SELECT _queue, count(*) FROM gone WHERE live
            RETURNING finished INTO _live;
            IF _live < cardinality(acked) THEN
                RAISE SQLSTATE 'PQ001';
            END IF;
            acked := ARRAY(SELECT unnest(acked) ORDER BY 1);
            RETURN;
        EXCEPTION WHEN SQLSTATE 'PQ001' THEN
            NULL;
        END;
    END IF;

    IF _groups IS NOT NULL THEN
        PERFORM FROM (SELECT name FROM unnest(_groups) name ORDER BY name COLLATE "C") wanted,
            LATERAL (SELECT FROM payq_groups WHERE queue = _queue AND grp = wanted.name FOR UPDATE) locked;
    END IF;
    -- The count makes the clock wait for the last lock.
    WITH locked AS MATERIALIZED (
        SELECT n, p.* FROM unnest(acked) n, LATERAL (
            SELECT ctid AS place, grp, due_at FROM payq_payments
            WHERE queue = _queue AND seq = _seqs[n] AND turn = _generations[n] AND token IS NOT NULL FOR UPDATE) p
    ), clock AS MATERIALIZED (SELECT count(*), clock_timestamp() AS now FROM locked)
    SELECT array_agg(n), array_agg(place), array_agg(grp) INTO acked, _places, _groups
    FROM (SELECT locked.* FROM locked, clock WHERE due_at > clock.now ORDER BY n) live;

    IF acked IS NOT NULL THEN
        PERFORM payq_finish(_queue, _places, false, _retention_us);
    ELSE
        PERFORM payq_await_standby(_queue);
    END IF;
    IF '' <> ANY (_groups) THEN
        SELECT bool_or(payq_advance(_queue, grp, _seqs[n])) INTO advanced
        FROM unnest(acked, _groups) item (n, grp) WHERE grp <> '';
    END IF;
END $$;

CREATE FUNCTION payq_ack_results(_queue bigint, _ids text[], _seqs bigint[], _generations bigint[], _tokens bytea[],
    _retention_us bigint, _results bytea[], OUT acked bigint[], OUT advanced boolean) LANGUAGE plpgsql AS $$
DECLARE
    _outcomes payq_outcome[] := ARRAY(
        SELECT (
            SELECT ROW(p.amount, p.deliveries, p.submitted_at, NULL, p.currency, p.grp, item.result)::payq_outcome
            FROM payq_payments p WHERE p.queue = _queue AND p.seq = item.seq AND item.result IS NOT NULL)
        FROM unnest(_seqs, _results) item (seq, result));
    _now timestamptz;
BEGIN
    SELECT * INTO acked, advanced FROM payq_ack(_queue, _ids, _seqs, _generations, _tokens, _retention_us);
    _now := clock_timestamp();
    UPDATE payq_ids i SET outcome = ROW((kept).amount, (kept).deliveries, (kept).submitted_at, _now, (kept).currency, (kept).grp, (kept).result)
    FROM (
        SELECT _outcomes[n] AS kept, (SELECT ctid FROM payq_ids WHERE queue = _queue AND id = _ids[n]) AS place
        FROM unnest(acked) n WHERE _results[n] IS NOT NULL OFFSET 0) item
    WHERE i.ctid = item.place;
END $$;

CREATE FUNCTION payq_ack_and_take(_queue bigint, _ids text[], _seqs bigint[], _generations bigint[], _tokens bytea[],
    _retention_us bigint, _results bytea[],
    _limit bigint, _group text, _lease_us bigint, _owner text, _max_deliveries bigint, _token bytea, _floors timestamptz[])
RETURNS TABLE (acked bigint[], advanced boolean,
    seq bigint, id text, amount bigint, currency text, grp text, priority smallint, delay_ns bigint,
    body bytea, headers bytea, deliveries bigint,
    generation bigint, lapsed boolean, redelivered boolean, submitted_at timestamptz, not_before timestamptz)
LANGUAGE plpgsql AS $$
BEGIN
    PERFORM pg_advisory_xact_lock(payq_token_lock(_token));
    IF _results IS NULL THEN
        SELECT * INTO acked, advanced FROM payq_ack(_queue, _ids, _seqs, _generations, _tokens, _retention_us);
    ELSE
        SELECT * INTO acked, advanced FROM payq_ack_results(_queue, _ids, _seqs, _generations, _tokens, _retention_us, _results);
    END IF;
    RETURN NEXT;
    RETURN QUERY SELECT NULL::bigint[], NULL::boolean, *
    FROM payq_take_v6(_queue, _limit, _group, _lease_us, _owner, _max_deliveries, _token, _floors);
END $$;

CREATE FUNCTION payq_ack_one(_queue bigint, _id text, _seq bigint, _generation bigint, _token bytea,
    _retention_us bigint, _transactional boolean, _result bytea) RETURNS boolean LANGUAGE plpgsql AS $$
DECLARE
    _now      timestamptz := clock_timestamp();
    _group    text        := '';
    _deadline timestamptz;
    _outcome  payq_outcome;
BEGIN
    IF _transactional AND current_setting('payq.transactional', true) IS DISTINCT FROM 'on' THEN
        RAISE SQLSTATE 'PQ002' USING MESSAGE = 'the transaction that Transactional began has ended';
    END IF;
    -- The first try finds a payment with no group, and a second one a payment whose group
    -- is locked. The lease may have been renewed during the wait for that lock.
    LOOP
        DELETE FROM payq_payments
        WHERE queue = _queue AND seq = _seq AND id = _id AND turn = _generation AND token = _token AND due_at > _now
            AND grp = _group
        RETURNING due_at, amount, deliveries, submitted_at, currency
        INTO _deadline, _outcome.amount, _outcome.deliveries, _outcome.submitted_at, _outcome.currency;
        EXIT WHEN FOUND OR _group <> '';
        SELECT grp INTO _group FROM payq_groups WHERE queue = _queue AND grp = (
            SELECT grp FROM payq_payments WHERE queue = _queue AND seq = _seq AND token = _token AND due_at > _now)
        FOR UPDATE;
        EXIT WHEN NOT FOUND;
    END LOOP;

    _now := clock_timestamp();
    IF _deadline IS NULL OR _deadline <= _now THEN
        -- An old snapshot may have missed the lease, or its renewal. Locking the row then
        -- gives a serialization failure, where "stale" would be untrue.
        IF current_setting('transaction_isolation') IN ('repeatable read', 'serializable') THEN
            PERFORM FROM payq_payments WHERE queue = _queue AND seq = _seq AND id = _id AND turn <= _generation
            FOR UPDATE SKIP LOCKED;
        END IF;
        RAISE SQLSTATE 'PQ001' USING MESSAGE = 'the receipt is stale';
    END IF;

    INSERT INTO payq_tallies (queue, finished) VALUES (_queue, 1);
    IF _retention_us > 0 OR _result IS NOT NULL THEN
        SELECT _now, _group, _result INTO _outcome.finished_at, _outcome.grp, _outcome.result;
        UPDATE payq_ids SET forget_at = _now + nullif(_retention_us, 0) * interval '1 microsecond',
            outcome = CASE WHEN _result IS NOT NULL THEN _outcome END
        WHERE queue = _queue AND id = _id;
    END IF;
    RETURN CASE WHEN _group = '' THEN false ELSE payq_advance(_queue, _group, _seq) END;
END $$;

CREATE PROCEDURE payq_ack_plain(_queue bigint, _id text, _seq bigint, _generation bigint, _token bytea,
    _retention_us bigint) LANGUAGE plpgsql AS $$
DECLARE
    _live boolean;
BEGIN
    -- This isn't part of the WHERE, because in another transaction the DELETE itself could fail, and hide PQ002.
    IF current_setting('payq.transactional', true) = 'on' THEN
        DELETE FROM payq_payments
        WHERE queue = _queue AND seq = _seq AND id = _id AND turn = _generation AND token = _token AND grp = ''
            AND due_at > clock_timestamp()
        RETURNING due_at > clock_timestamp() INTO _live;
    END IF;
    IF _live IS NOT TRUE THEN
        -- This sorts out every other case. Its error undoes the DELETE of a lease that has just run out.
        PERFORM payq_ack_one(_queue, _id, _seq, _generation, _token, _retention_us, true, NULL);
        RETURN;
    END IF;
    INSERT INTO payq_tallies (queue, finished) VALUES (_queue, 1);
    IF _retention_us > 0 THEN
        UPDATE payq_ids SET forget_at = clock_timestamp() + _retention_us * interval '1 microsecond' WHERE queue = _queue AND id = _id;
    END IF;
END $$;

CREATE FUNCTION payq_ack_tx_v6(_queue bigint, _id text, _seq bigint, _generation bigint, _token bytea,
    _retention_us bigint, _result bytea, OUT acked boolean, OUT xid bigint) LANGUAGE plpgsql AS $$
BEGIN
    IF payq_ack_one(_queue, _id, _seq, _generation, _token, _retention_us, false, _result) THEN
        xid := pg_current_xact_id()::text::bigint;
    END IF;
    acked := true;
EXCEPTION WHEN SQLSTATE 'PQ001' THEN
    PERFORM payq_await_standby(_queue);
    acked := false;
END $$;

CREATE OR REPLACE FUNCTION payq_settle(_queue bigint, _id text, _seq bigint, _generation bigint, _token bytea,
    _verb text, _delay_us bigint, _reason bytea) RETURNS TABLE (died boolean, sooner boolean) LANGUAGE plpgsql AS $$
DECLARE
    _now   timestamptz := clock_timestamp();
    _lease record;
BEGIN
    SELECT ctid AS place, phase, due_at INTO _lease FROM payq_payments
    WHERE queue = _queue AND seq = _seq AND id = _id AND turn = _generation AND token = _token AND due_at > _now
    FOR UPDATE;
    _now := clock_timestamp();
    IF NOT FOUND OR _lease.due_at <= _now THEN
        PERFORM payq_await_standby(_queue);
        RETURN;
    END IF;

    died := _verb = 'reject' OR (_verb IN ('expire', 'nack') AND _lease.phase = 'last_lease');
    UPDATE payq_payments SET
        phase = CASE WHEN died THEN 'dead' WHEN _verb = 'extend' THEN phase ELSE 'waiting' END,
        due_at = CASE WHEN died THEN _now ELSE _now + _delay_us * interval '1 microsecond' END,
        token = CASE WHEN _verb = 'extend' THEN token END,
        deliveries = deliveries - (_verb = 'postpone')::integer,
        reason = CASE WHEN _verb IN ('extend', 'postpone') THEN reason ELSE _reason END
    WHERE ctid = _lease.place
    RETURNING NOT died AND (_verb <> 'extend' OR due_at < _lease.due_at) INTO sooner;
    RETURN NEXT;
END $$;

CREATE FUNCTION payq_settle_many(_queue bigint, _ids text[], _seqs bigint[], _generations bigint[], _tokens bytea[],
    _verbs text[], _delays_us bigint[], _reasons bytea[], OUT died boolean[], OUT sooner boolean) LANGUAGE plpgsql AS $$
DECLARE
    _n       integer;
    _settled record;
BEGIN
    died := array_fill(NULL::boolean, ARRAY[cardinality(_ids)]);
    sooner := false;
    FOR _n IN SELECT n FROM generate_subscripts(_seqs, 1) n ORDER BY _seqs[n] LOOP
        SELECT * INTO _settled
        FROM payq_settle(_queue, _ids[_n], _seqs[_n], _generations[_n], _tokens[_n], _verbs[_n], _delays_us[_n], _reasons[_n]);
        died[_n] := _settled.died;
        sooner := sooner OR _settled.sooner IS TRUE;
    END LOOP;
END $$;

CREATE FUNCTION payq_redrive_v6(_queue bigint, _id text) RETURNS SETOF payq_status_v6 LANGUAGE plpgsql AS $$
DECLARE
    _status payq_status_v6;
    _place  tid;
BEGIN
    PERFORM payq_await_standby(_queue);
    LOOP
        SELECT * INTO _status FROM payq_lookup_v6(_queue, _id);
        IF NOT FOUND THEN
            RETURN;
        END IF;
        EXIT WHEN _status.state <> 'dead';
        SELECT ctid INTO _place FROM payq_payments WHERE queue = _queue AND seq = _status.seq AND phase = 'dead' FOR UPDATE;
        UPDATE payq_payments SET phase = 'waiting', due_at = clock_timestamp(), deliveries = 0 WHERE ctid = _place;
        EXIT WHEN FOUND;
    END LOOP;
    RETURN NEXT _status;
END $$;

CREATE FUNCTION payq_resolve(_queue bigint, _id text, _retention_us bigint, _result bytea) RETURNS SETOF payq_status_v6
LANGUAGE plpgsql AS $$
DECLARE
    _status payq_status_v6;
    _locked record;
BEGIN
    PERFORM payq_await_standby(_queue);
    LOOP
        SELECT * INTO _status FROM payq_lookup_v6(_queue, _id);
        IF NOT FOUND THEN
            RETURN;
        END IF;
        EXIT WHEN _status.state <> 'dead';
        PERFORM FROM payq_groups WHERE queue = _queue AND grp = _status.grp FOR UPDATE;
        SELECT ctid AS place, deliveries INTO _locked FROM payq_payments
        WHERE queue = _queue AND seq = _status.seq AND phase = 'dead' FOR UPDATE;
        CONTINUE WHEN NOT FOUND;
        UPDATE payq_ids
        SET outcome = ROW(_status.amount, _locked.deliveries, _status.submitted_at, clock_timestamp(), _status.currency, _status.grp, _result)
        WHERE queue = _queue AND id = _id;
        PERFORM payq_finish(_queue, ARRAY[_locked.place], false, _retention_us);
        IF _status.grp <> '' THEN
            PERFORM payq_advance(_queue, _status.grp, _status.seq);
        END IF;
        EXIT;
    END LOOP;
    RETURN NEXT _status;
END $$;

CREATE FUNCTION payq_cancel_v6(_queue bigint, _id text, _retention_us bigint) RETURNS SETOF payq_status_v6
LANGUAGE plpgsql AS $$
DECLARE
    _status payq_status_v6;
    _locked record;
BEGIN
    PERFORM payq_await_standby(_queue);
    SELECT * INTO _status FROM payq_lookup_v6(_queue, _id);
    IF NOT FOUND THEN
        RETURN;
    ELSIF _status.state NOT IN ('in_flight', 'completed', 'canceled') THEN
        PERFORM FROM payq_groups WHERE queue = _queue AND grp = _status.grp FOR UPDATE;
        SELECT p.ctid AS place, p AS payment INTO _locked FROM payq_payments p
        WHERE p.queue = _queue AND p.seq = _status.seq FOR UPDATE;
        IF NOT FOUND THEN
            -- It has finished since. If its id is in use again, it was unknown in between.
            RETURN QUERY SELECT * FROM payq_lookup_v6(_queue, _id) WHERE state IN ('completed', 'canceled');
            RETURN;
        END IF;
        _status := payq_describe_v6(_locked.payment, clock_timestamp());
        IF _status.state <> 'in_flight' THEN
            PERFORM payq_finish(_queue, ARRAY[_locked.place], true, _retention_us);
            IF _status.grp <> '' AND _status.state <> 'blocked' THEN
                PERFORM payq_advance(_queue, _status.grp, _status.seq);
            END IF;
        END IF;
    END IF;
    RETURN NEXT _status;
END $$;

CREATE OR REPLACE FUNCTION payq_cancel_group(_queue bigint, _group text, _retention_us bigint)
RETURNS TABLE (canceled bigint, head_seq bigint, head_id text, lapsed boolean) LANGUAGE plpgsql AS $$
DECLARE
    _head   record;
    _places tid[];
BEGIN
    PERFORM payq_require_primary();
    PERFORM payq_await_standby(_queue);
    SELECT ctid AS place, seq, id, token, due_at INTO _head FROM payq_payments
    WHERE queue = _queue AND seq = (SELECT head FROM payq_groups WHERE queue = _queue AND grp = _group);
    IF FOUND AND _head.token IS NULL THEN
        SELECT head INTO head_seq FROM payq_groups WHERE queue = _queue AND grp = _group FOR UPDATE;
        SELECT ctid AS place, seq, id, token, due_at INTO _head FROM payq_payments
        WHERE queue = _queue AND seq = head_seq FOR UPDATE;
    END IF;
    IF NOT FOUND THEN
        RETURN;
    ELSIF _head.token IS NOT NULL THEN
        RETURN QUERY SELECT 0::bigint, _head.seq, _head.id, _head.due_at <= clock_timestamp();
        RETURN;
    END IF;

    _places := _head.place || ARRAY(
        SELECT ctid FROM payq_payments
        WHERE queue = _queue AND phase = 'blocked' AND (grp, seq) > (_group, head_seq) AND grp <= _group
        ORDER BY grp, seq);
    PERFORM payq_finish(_queue, _places, true, _retention_us);
    DELETE FROM payq_groups WHERE queue = _queue AND grp = _group;
    RETURN QUERY SELECT cardinality(_places)::bigint, head_seq, '', false;
END $$;

CREATE FUNCTION payq_pause(_name text, _length_us bigint) RETURNS SETOF void LANGUAGE plpgsql AS $$
DECLARE
    _queue bigint := payq_open(_name); -- a restore or a failover may have lost the queue's row
BEGIN
    UPDATE payq_queues
    SET paused_until = CASE WHEN _length_us > 0 THEN greatest(paused_until, clock_timestamp() + _length_us * interval '1 microsecond') END
    WHERE queue = _queue;
END $$;

CREATE OR REPLACE FUNCTION payq_outlook(_queue bigint, _groups text[], _most bigint, _horizon_us bigint, _floors timestamptz[])
RETURNS TABLE (grp text, ready bigint, next_us bigint) LANGUAGE plpgsql AS $$
DECLARE
    _now     timestamptz := clock_timestamp();
    _horizon timestamptz := _now + _horizon_us * interval '1 microsecond';
    _resumes timestamptz;
BEGIN
    PERFORM payq_require_primary();
    SELECT paused_until, payq_floors_in_force(paused_until, imported_at, _floors, _now) INTO _resumes, _floors
    FROM payq_queues WHERE queue = _queue;
    IF _resumes > _now THEN
        RETURN QUERY SELECT '', 0::bigint, (extract(epoch FROM least(_resumes, _horizon) - _now) * 1000000)::bigint;
        RETURN;
    END IF;
    IF _most > 0 THEN
        SELECT count(*) INTO ready FROM (
            SELECT FROM generate_series(1, -1, -1) lane, LATERAL (
                SELECT FROM payq_payments p
                WHERE p.queue = _queue AND p.priority = lane AND p.phase IN ('waiting', 'leased')
                    AND p.due_at BETWEEN coalesce(_floors[lane + 2], '-infinity') AND _now
                ORDER BY p.due_at LIMIT _most) due
            LIMIT _most) due;
        -- A program that wakes a receiver asks again afterwards.
        next_us := _horizon_us;
        IF ready = 0 THEN
            SELECT extract(epoch FROM least(min(due.due_at), _horizon) - _now) * 1000000 INTO next_us
            FROM generate_series(1, -1, -1) lane, LATERAL (
                SELECT p.due_at FROM payq_payments p
                WHERE p.queue = _queue AND p.priority = lane AND p.phase IN ('waiting', 'leased')
                    AND p.due_at > _now AND p.due_at < _horizon
                ORDER BY p.due_at LIMIT 1) due;
        END IF;
        grp := '';
        RETURN NEXT;
    END IF;
    IF cardinality(_groups) > 0 THEN
        RETURN QUERY SELECT wanted, (head.due_at <= _now)::integer::bigint,
            CASE WHEN head.due_at <= _now THEN _horizon_us
                 ELSE (extract(epoch FROM least(head.due_at, _horizon) - _now) * 1000000)::bigint END
        FROM unnest(_groups) wanted, LATERAL (
            SELECT p.phase, p.due_at FROM payq_payments p
            WHERE p.queue = _queue AND p.seq = (SELECT g.head FROM payq_groups g WHERE g.queue = _queue AND g.grp = wanted)
            OFFSET 0) head
        WHERE head.phase IN ('waiting', 'leased');
    END IF;
END $$;

CREATE FUNCTION payq_end_overdue() RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    _pid integer;
BEGIN
    FOR _pid IN
        SELECT pid FROM pg_stat_activity
        WHERE datname = current_database() AND wait_event IS DISTINCT FROM 'SyncRep'
            AND xact_start + substring(application_name FROM ' payq:([0-9]{1,9})s$')::integer * interval '1 second' < clock_timestamp()
    LOOP
        BEGIN
            PERFORM pg_terminate_backend(_pid);
        EXCEPTION WHEN insufficient_privilege THEN
            NULL; -- it is left to a handle of the session's own role
        END;
    END LOOP;
EXCEPTION WHEN insufficient_privilege THEN
    NULL; -- this role may not read pg_stat_activity
END $$;

CREATE OR REPLACE FUNCTION payq_tidy(_queue bigint, _limit bigint) RETURNS boolean LANGUAGE plpgsql AS $$
DECLARE
    _now     timestamptz := clock_timestamp();
    _overdue tid[];
    _tallies tid[];
BEGIN
    PERFORM payq_end_overdue();
    _overdue := ARRAY(
        SELECT ctid FROM payq_ids WHERE queue = _queue AND forget_at <= _now
        ORDER BY forget_at LIMIT _limit FOR UPDATE SKIP LOCKED);
    -- So that a quiet queue writes nothing.
    IF cardinality(_overdue) = 0 AND NOT EXISTS (SELECT FROM payq_tallies WHERE queue = _queue OFFSET 1) THEN
        RETURN false;
    END IF;
    _tallies := ARRAY(SELECT ctid FROM payq_tallies WHERE queue = _queue LIMIT _limit FOR UPDATE SKIP LOCKED);

    DELETE FROM payq_ids WHERE ctid = ANY (_overdue);
    WITH added AS (DELETE FROM payq_tallies WHERE ctid = ANY (_tallies) RETURNING finished)
    INSERT INTO payq_tallies (queue, finished)
    SELECT _queue, coalesce(sum(finished), 0) - cardinality(_overdue) FROM added;
    RETURN _limit IN (cardinality(_overdue), cardinality(_tallies));
END $$;

CREATE FUNCTION payq_status_v5(_s payq_status_v6) RETURNS payq_status LANGUAGE plpgsql AS $$
BEGIN
    RETURN ROW(_s.seq, _s.id, _s.amount, _s.currency, _s.grp, _s.priority, _s.delay_ns, _s.body, _s.headers, _s.deliveries,
        _s.state, _s.lapsed, _s.delivered, _s.submitted_at, _s.visible_at, _s.died_at, _s.owner, _s.reason)::payq_status;
END $$;

CREATE OR REPLACE FUNCTION payq_describe(_p payq_payments, _now timestamptz) RETURNS payq_status LANGUAGE plpgsql AS $$
BEGIN
    RETURN payq_status_v5(payq_describe_v6(_p, _now));
END $$;

CREATE OR REPLACE FUNCTION payq_lookup(_queue bigint, _id text) RETURNS SETOF payq_status LANGUAGE plpgsql AS $$
BEGIN
    RETURN QUERY SELECT v5.* FROM payq_lookup_v6(_queue, _id) s, payq_status_v5(s) v5;
END $$;

CREATE OR REPLACE FUNCTION payq_list(_queue bigint, _state text, _after bigint, _last bigint, _limit bigint)
RETURNS SETOF payq_status LANGUAGE plpgsql AS $$
BEGIN
    RETURN QUERY SELECT v5.* FROM payq_list_v6(_queue, _state, _after, _last, _limit) s, payq_status_v5(s) v5;
END $$;

CREATE OR REPLACE FUNCTION payq_redrive(_queue bigint, _id text) RETURNS SETOF payq_status LANGUAGE plpgsql AS $$
BEGIN
    RETURN QUERY SELECT v5.* FROM payq_redrive_v6(_queue, _id) s, payq_status_v5(s) v5;
END $$;

CREATE OR REPLACE FUNCTION payq_cancel(_queue bigint, _id text, _retention_us bigint)
RETURNS SETOF payq_status LANGUAGE plpgsql AS $$
BEGIN
    RETURN QUERY SELECT v5.* FROM payq_cancel_v6(_queue, _id, _retention_us) s, payq_status_v5(s) v5;
END $$;

CREATE OR REPLACE FUNCTION payq_submit(_queue bigint, _ids text[], _fingerprints bigint[], _amounts bigint[],
    _currencies text[], _groups text[], _priorities smallint[], _delays_ns bigint[], _bodies bytea[],
    _headers bytea[], _skipped text[], _linked boolean,
    OUT accepted boolean, OUT known_ids text[], OUT known_fingerprints bigint[], OUT xid bigint)
LANGUAGE plpgsql AS $$
BEGIN
    SELECT s.accepted, s.known_ids, s.known_fingerprints, s.xid INTO accepted, known_ids, known_fingerprints, xid
    FROM payq_submit_v6(_queue, _ids, _fingerprints, _amounts, _currencies, _groups, _priorities, _delays_ns, _bodies,
        _headers, _skipped, _linked, NULL, false) s;
END $$;

CREATE OR REPLACE FUNCTION payq_take(_queue bigint, _limit bigint, _group text, _lease_us bigint, _owner text,
    _max_deliveries bigint, _token bytea, _floors timestamptz[])
RETURNS TABLE (seq bigint, id text, amount bigint, currency text, grp text, priority smallint, delay_ns bigint,
    body bytea, headers bytea, deliveries bigint,
    generation bigint, lapsed boolean, redelivered boolean, submitted_at timestamptz)
LANGUAGE plpgsql AS $$
BEGIN
    RETURN QUERY SELECT t.seq, t.id, t.amount, t.currency, t.grp, t.priority, t.delay_ns, t.body, t.headers, t.deliveries,
        t.generation, t.lapsed, t.redelivered, t.submitted_at
    FROM payq_take_v6(_queue, _limit, _group, _lease_us, _owner, _max_deliveries, _token, _floors) t;
END $$;

CREATE OR REPLACE FUNCTION payq_ack_tx(_queue bigint, _id text, _seq bigint, _generation bigint, _token bytea,
    _retention_us bigint, OUT acked boolean, OUT xid bigint) LANGUAGE plpgsql AS $$
BEGIN
    SELECT * INTO acked, xid FROM payq_ack_tx_v6(_queue, _id, _seq, _generation, _token, _retention_us, NULL);
END $$;

SELECT payq_pin('payq_open', 'payq_lookup_v6', 'payq_lookup_many', 'payq_ended', 'payq_last_seq', 'payq_list_v6',
    'payq_list_group', 'payq_stats', 'payq_stats_v6', 'payq_is_idle', 'payq_submit_v6', 'payq_take_v6',
    'payq_undo_leases', 'payq_expire', 'payq_ack', 'payq_ack_one', 'payq_ack_plain', 'payq_ack_results',
    'payq_ack_and_take', 'payq_ack_tx_v6', 'payq_settle', 'payq_settle_many', 'payq_redrive_v6', 'payq_resolve',
    'payq_cancel_v6', 'payq_cancel_group', 'payq_pause', 'payq_outlook', 'payq_announce', 'payq_floors', 'payq_tidy',
    'payq_lookup', 'payq_list', 'payq_redrive', 'payq_cancel', 'payq_submit', 'payq_take', 'payq_ack_tx');

INSERT INTO payq_versions VALUES (6, 5);

-- The new columns rewrite nothing, but need exclusive locks, so they come last. Every call
-- queues behind a request for such a lock. So the tries are brief, though each is longer
-- than the last. The first LOCK, which blocks no call, waits for autovacuum to give way.
LOCK payq_queues, payq_ids IN SHARE UPDATE EXCLUSIVE MODE;
DO $$
BEGIN
    FOR _try IN 1..40 LOOP
        BEGIN
            PERFORM set_config('lock_timeout', least(20 + 20 * _try, 500)::text, true);
            ALTER TABLE payq_ids ADD outcome payq_outcome;
            ALTER TABLE payq_payments ADD not_before timestamptz;
            ALTER TABLE payq_queues ADD paused_until timestamptz, ADD imported_at timestamptz;
            RETURN;
        EXCEPTION WHEN lock_not_available THEN
            PERFORM pg_sleep(0.1 + 0.02 * _try);
        END;
    END LOOP;
    RAISE lock_not_available USING MESSAGE = 'open transactions kept using the payq tables for too long to add a column: '
        'find them in pg_locks, and migrate again';
END $$;
