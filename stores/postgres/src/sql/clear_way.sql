-- Ends the sessions that one of twinlog's in this database waits for, also through others, and names them. A prepared
-- transaction has no session, and gives a null. Making a slot waits for every writer on the server, and can be done
-- without, so it ends none in another database.
WITH RECURSIVE ours AS (
    SELECT pid, backend_type = 'walsender' OR query LIKE 'SELECT pg\_create\_logical%' AS makes_slot FROM pg_stat_activity
    WHERE (datname, usename, application_name) = (current_database(), session_user, current_setting('application_name'))
), chain (pid, makes_slot) AS (
    TABLE ours
    UNION
    SELECT unnest(pg_blocking_pids(pid)), makes_slot FROM chain
), in_the_way AS MATERIALIZED (
    SELECT DISTINCT pid, usename, application_name FROM chain JOIN pg_stat_activity USING (pid)
    WHERE (datname = current_database() OR NOT makes_slot) AND pid NOT IN (SELECT pid FROM ours)
)
SELECT format('pid %s (user %L, application %L)', pid, usename, application_name) FROM in_the_way WHERE pg_terminate_backend(pid)
UNION ALL
SELECT NULL FROM chain WHERE pid = 0
