-- The forms that programs of schema version 5 call. Each passes its work on.

CREATE TYPE payq_status AS (
    seq bigint, id text, amount bigint, currency text, grp text, priority smallint, delay_ns bigint,
    body bytea, headers bytea, deliveries bigint,
    state text,
    lapsed boolean,
    delivered boolean, submitted_at timestamptz, visible_at timestamptz, died_at timestamptz, owner text, reason bytea
);

CREATE FUNCTION payq_status_v5(_s payq_status_v6) RETURNS payq_status LANGUAGE plpgsql AS $$
BEGIN
    RETURN ROW(_s.seq, _s.id, _s.amount, _s.currency, _s.grp, _s.priority, _s.delay_ns, _s.body, _s.headers, _s.deliveries,
        _s.state, _s.lapsed, _s.delivered, _s.submitted_at, _s.visible_at, _s.died_at, _s.owner, _s.reason)::payq_status;
END $$;

-- A call that began before the migration to version 6 may still reach this one.
CREATE FUNCTION payq_describe(_p payq_payments, _now timestamptz) RETURNS payq_status LANGUAGE plpgsql AS $$
BEGIN
    RETURN payq_status_v5(payq_describe_v6(_p, _now));
END $$;

CREATE FUNCTION payq_lookup(_queue bigint, _id text) RETURNS SETOF payq_status LANGUAGE plpgsql AS $$
BEGIN
    RETURN QUERY SELECT v5.* FROM payq_lookup_v6(_queue, _id) s, payq_status_v5(s) v5;
END $$;

CREATE FUNCTION payq_list(_queue bigint, _state text, _after bigint, _last bigint, _limit bigint)
RETURNS SETOF payq_status LANGUAGE plpgsql AS $$
BEGIN
    RETURN QUERY SELECT v5.* FROM payq_list_v6(_queue, _state, _after, _last, _limit) s, payq_status_v5(s) v5;
END $$;

CREATE FUNCTION payq_redrive(_queue bigint, _id text) RETURNS SETOF payq_status LANGUAGE plpgsql AS $$
BEGIN
    RETURN QUERY SELECT v5.* FROM payq_redrive_v6(_queue, _id) s, payq_status_v5(s) v5;
END $$;

CREATE FUNCTION payq_cancel(_queue bigint, _id text, _retention_us bigint)
RETURNS SETOF payq_status LANGUAGE plpgsql AS $$
BEGIN
    RETURN QUERY SELECT v5.* FROM payq_cancel_v6(_queue, _id, _retention_us) s, payq_status_v5(s) v5;
END $$;

CREATE FUNCTION payq_submit(_queue bigint, _ids text[], _fingerprints bigint[], _amounts bigint[],
    _currencies text[], _groups text[], _priorities smallint[], _delays_ns bigint[], _bodies bytea[],
    _headers bytea[], _skipped text[], _linked boolean,
    OUT accepted boolean, OUT known_ids text[], OUT known_fingerprints bigint[], OUT xid bigint)
LANGUAGE plpgsql AS $$
BEGIN
    SELECT s.accepted, s.known_ids, s.known_fingerprints, s.xid INTO accepted, known_ids, known_fingerprints, xid
    FROM payq_submit_v6(_queue, _ids, _fingerprints, _amounts, _currencies, _groups, _priorities, _delays_ns, _bodies,
        _headers, _skipped, _linked, NULL, false) s;
END $$;

CREATE FUNCTION payq_take(_queue bigint, _limit bigint, _group text, _lease_us bigint, _owner text,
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

CREATE FUNCTION payq_ack_tx(_queue bigint, _id text, _seq bigint, _generation bigint, _token bytea,
    _retention_us bigint, OUT acked boolean, OUT xid bigint) LANGUAGE plpgsql AS $$
BEGIN
    SELECT * INTO acked, xid FROM payq_ack_tx_v6(_queue, _id, _seq, _generation, _token, _retention_us, NULL);
END $$;

SELECT payq_pin('payq_lookup', 'payq_list', 'payq_redrive', 'payq_cancel', 'payq_submit', 'payq_take', 'payq_ack_tx');
