-- How the server tells twinlog something through the stream. capture/message.rs is the other end.
--
-- Any role can emit a message, and any slot can read one. So twinlog's are encrypted, and signed
-- together with their transaction's id. The key is a file in the data directory, since a role may be
-- allowed to read every table.

-- NULL if the file is missing or damaged.
CREATE OR REPLACE FUNCTION twinlog.message_key() RETURNS bytea
LANGUAGE sql SET search_path = pg_catalog, pg_temp AS $$
    SELECT sha256(file) FROM pg_read_binary_file('twinlog.key', 0, 100, true) AS file WHERE length(file) = 73
$$;

CREATE OR REPLACE FUNCTION twinlog.make_message_key() RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    IF twinlog.message_key() IS NULL THEN
        -- All databases share the file, and this catalog's lock.
        LOCK pg_shseclabel IN SHARE UPDATE EXCLUSIVE MODE;
    END IF;
    IF twinlog.message_key() IS NULL THEN
        EXECUTE format('COPY (SELECT concat(gen_random_uuid(), gen_random_uuid())) TO %L',
            current_setting('data_directory') || '/twinlog.key');
    END IF;
END $$;

-- The stream does not say which savepoint a message belongs to. A row that is written beside it does.
CREATE UNLOGGED TABLE IF NOT EXISTS information_schema.twinlog_scratch ();

CREATE OR REPLACE FUNCTION twinlog.tell(news json) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET enable_seqscan = off AS $$
DECLARE
    key CONSTANT bytea := twinlog.message_key();
    nonce CONSTANT bytea := uuid_send(gen_random_uuid());
    written record;
    plain bytea;
    sealed bytea;
BEGIN
    INSERT INTO information_schema.twinlog_scratch DEFAULT VALUES RETURNING ctid, xmin INTO written;
    DELETE FROM information_schema.twinlog_scratch WHERE ctid = written.ctid;
    plain := xidsend(written.xmin) || convert_to(news::text, 'UTF8');
    -- Counter mode. Bit strings are the only values that have an exclusive or.
    SELECT nonce || string_agg(substr(varbit_send(
        ('x' || encode(block, 'hex'))::varbit
        # ('x' || encode(substr(sha256(key || nonce || int4send(number)), 1, length(block)), 'hex'))::varbit), 5), '' ORDER BY number)
    INTO sealed
    FROM generate_series(0, (length(plain) - 1) / 32) AS number, substr(plain, number * 32 + 1, 32) AS block;
    PERFORM pg_logical_emit_message(true, 'twinlog',
        sha256(key || sha256(key || xidsend(pg_current_xact_id()::xid) || sealed)) || sealed);
    -- The server places a message where its record ends, which is where the next one begins. A row there could overtake it.
    PERFORM pg_logical_emit_message(true, 'twinlog', ''::text);
END $$;
