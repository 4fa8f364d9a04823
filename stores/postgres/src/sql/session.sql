-- Every value is written and read under these settings, whatever each server's own are.
-- A setting that this version lacks, or that this role may not change, is passed over.
SET role = none;
SELECT pg_catalog.set_config('search_path', 'pg_catalog, pg_temp', false);
SELECT count(set_config(name, wanted, false))
FROM (VALUES
    ('client_encoding',
        CASE current_setting('server_encoding') WHEN 'SQL_ASCII' THEN 'SQL_ASCII' ELSE 'UTF8' END),
    ('DateStyle', 'ISO, MDY'),
    ('IntervalStyle', 'postgres'),
    ('TimeZone', 'UTC'),
    ('extra_float_digits', '3'),
    ('bytea_output', 'hex'),
    ('lc_monetary', 'C'),
    ('xmloption', 'content'),
    ('array_nulls', 'on'),
    ('standard_conforming_strings', 'on'),
    ('quote_all_identifiers', 'off'),
    ('client_min_messages', 'error'),
    ('row_security', 'off'),
    ('jit', 'off'),
    ('default_tablespace', ''),
    ('default_transaction_read_only', 'off'),
    ('default_transaction_isolation', 'read committed'),
    ('synchronous_commit', 'local'),
    ('statement_timeout', '0'),
    ('lock_timeout', '0'),
    ('transaction_timeout', '0'),
    ('idle_session_timeout', '0'),
    ('idle_in_transaction_session_timeout', '0'),
    ('client_connection_check_interval', '500'),
    ('session_replication_role', 'replica')
) AS settings (name, wanted)
JOIN pg_settings USING (name)
WHERE context = 'user' OR current_setting('is_superuser') = 'on';
SELECT set_config('twinlog.unfenced', 'on', false), set_config('twinlog.internal', 'on', false);
SELECT json_build_array(current_setting('server_version_num')::int, current_setting('is_superuser') = 'on');
