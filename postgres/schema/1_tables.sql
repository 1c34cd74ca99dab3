-- The tables.
--
-- This directory shows the current schema, one topic a file. It is for reading:
-- Migrate runs the files in ../migrations, and a test checks that both build the
-- same thing. To change the schema, add a migration and edit these files to match.
--
-- The busy functions turn arrays into rows with SELECT unnest(a), unnest(b). That is cheaper
-- than FROM unnest(a, b), which first stores all the rows.
--
-- Programs read a function's columns by position, so a released function keeps its
-- arguments and columns. One that needs more has a successor named for the schema
-- version that added it, such as payq_take_v6. The old forms are in 8_version5.sql.
--
-- No two of the library's calls deadlock, because each call that waits takes its
-- locks in this order:
--   1. rows of payq_groups, by name;
--   2. new keys of payq_ids, by id, or else rows of payq_payments, by seq;
--   3. rows of payq_ids whose retention has passed, by id.
-- A blocked payment is changed only under its group's lock, and an unfinished id
-- only under its payment's lock. The clock is read after locking. A receive skips locked
-- rows and waits only for payq_expire, which skips them too, so it can follow an ack.
-- Before any of these, a call that starts or undoes leases takes payq_token_lock.

-- One row for each file that has run. A program can use the schema if the
-- newest version that it knows lies between the last row's two numbers.
CREATE TABLE payq_versions (
    version       integer PRIMARY KEY,
    oldest_client integer NOT NULL
);

-- A queue's number is a hash of its name, so that it means the same after any restore.
CREATE TABLE payq_queues (
    queue bigint PRIMARY KEY,
    name  text COLLATE "C" NOT NULL,
    paused_until timestamptz, -- no lease begins before this
    imported_at  timestamptz  -- when an import last added payments
);

-- Numbers submits and deliveries. With a larger cache its values would not rise across sessions.
CREATE SEQUENCE payq_seq CACHE 1;

-- What is kept of a payment that was completed with a result.
CREATE TYPE payq_outcome AS (
    amount bigint, deliveries bigint, submitted_at timestamptz, finished_at timestamptz, currency text, grp text, result bytea
);

-- Every id from its submit until it is forgotten. An id never moves between
-- tables, so this primary key alone refuses a repeat, at any isolation level.
-- The id is finished once its row in payq_payments is gone.
CREATE TABLE payq_ids (
    queue       bigint  NOT NULL,
    seq         bigint  NOT NULL,
    fingerprint bigint  NOT NULL,
    forget_at   timestamptz, -- null: unfinished, or remembered for ever
    canceled    boolean NOT NULL DEFAULT false,
    id          text COLLATE "C" NOT NULL,
    outcome     payq_outcome, -- null unless it was completed with a result
    PRIMARY KEY (queue, id)
);
CREATE INDEX payq_ids_forget ON payq_ids (queue, forget_at) WHERE forget_at IS NOT NULL;

-- The unfinished payments.
--
--   phase       due_at                  once due_at has passed
--   blocked     the end of its delay    still blocked
--   waiting     when it can be taken    ready
--   leased      the lease's deadline    ready
--   last_lease  the lease's deadline    dead
--   dead        when it died            dead
--
-- So a lease ends without a write, and nothing depends on a sweeper.
CREATE TABLE payq_payments (
    queue        bigint      NOT NULL,
    seq          bigint      NOT NULL, -- drawn under the group's lock, so it orders the group
    amount       bigint      NOT NULL,
    delay_ns     bigint      NOT NULL,
    submitted_at timestamptz NOT NULL,
    due_at       timestamptz NOT NULL,
    deliveries   bigint      NOT NULL DEFAULT 0,
    turn         bigint      NOT NULL, -- the latest lease's generation, and seq before the first; orders equal due times
    priority     smallint    NOT NULL,
    token        bytea, -- the receipt's random part; null unless leased or last_lease
    phase        text COLLATE "C" NOT NULL,
    id           text COLLATE "C" NOT NULL,
    grp          text COLLATE "C" NOT NULL, -- empty: no group
    currency     text        NOT NULL,
    owner        text        NOT NULL DEFAULT '',
    reason       bytea       NOT NULL DEFAULT '', -- UTF-8, but text would refuse a NUL
    headers      bytea       NOT NULL, -- each key and value behind its length, as a varint
    body         bytea       NOT NULL,
    not_before   timestamptz, -- as it was submitted; due_at takes it into account
    PRIMARY KEY (queue, seq)
) WITH (
    autovacuum_vacuum_scale_factor = 0.02, autovacuum_vacuum_threshold = 1000, autovacuum_vacuum_cost_delay = 0,
    vacuum_truncate = false, -- truncation locks out every call
    fillfactor = 45 -- a lease's new row then fits on the same page, so its WAL record leaves out the body
);
CREATE INDEX payq_payments_due ON payq_payments (queue, priority, due_at, turn) WHERE phase IN ('waiting', 'leased');
CREATE INDEX payq_payments_last ON payq_payments (queue, due_at) WHERE phase = 'last_lease';
CREATE INDEX payq_payments_blocked ON payq_payments (queue, grp, seq) WHERE phase = 'blocked';
-- Queries ask for these two with ORDER BY seq, due_at, an order that the primary key can't supply.
CREATE INDEX payq_payments_leased ON payq_payments (queue, seq, due_at) WHERE token IS NOT NULL;
CREATE INDEX payq_payments_dead ON payq_payments (queue, seq, due_at) WHERE phase = 'dead';

-- The groups that have unfinished payments. The row is the group's lock.
-- Submits and acks write it, so that a transaction whose snapshot has missed
-- one gets a serialization failure and not a wrong head.
CREATE TABLE payq_groups (
    queue bigint NOT NULL,
    head  bigint, -- the seq of its oldest payment; null only inside payq_submit_v6
    grp   text COLLATE "C" NOT NULL,
    PRIMARY KEY (queue, grp)
) WITH (
    fillfactor = 70,
    autovacuum_vacuum_scale_factor = 0.02, autovacuum_vacuum_threshold = 1000, autovacuum_vacuum_cost_delay = 0,
    vacuum_truncate = false
);

-- The number of finished ids in payq_ids is the sum of these rows. Writers only
-- append, so they never wait for each other, and payq_tidy adds the rows up.
CREATE TABLE payq_tallies (
    queue    bigint NOT NULL,
    seq      bigint NOT NULL DEFAULT nextval('payq_seq'),
    finished bigint NOT NULL,
    PRIMARY KEY (queue, seq)
) WITH (autovacuum_vacuum_cost_delay = 0, vacuum_truncate = false);

-- Binds the functions that programs call to this schema, and to index plans. A
-- queue's tables swing between empty and huge faster than statistics follow, so
-- each statement is written to have one plan left under these settings: rows
-- are found one key at a time (OFFSET 0 keeps a subquery from being flattened
-- into a join), and changed by ctid.
CREATE FUNCTION payq_pin(VARIADIC _functions regproc[]) RETURNS void LANGUAGE plpgsql AS $$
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
