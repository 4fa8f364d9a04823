-- Ends this database's other sessions that one of twinlog's waits for, also through others, and names them.
WITH RECURSIVE ours AS (
    SELECT pid FROM pg_stat_activity
    WHERE (datname, usename, application_name) = (current_database(), session_user, current_setting('application_name'))
), chain (pid) AS (
    TABLE ours
    UNION
    SELECT unnest(pg_blocking_pids(pid)) FROM chain
), in_the_way AS MATERIALIZED (
    SELECT pid, usename, application_name FROM chain JOIN pg_stat_activity USING (pid)
    WHERE datname = current_database() AND pid NOT IN (TABLE ours)
)
SELECT format('pid %s (user %L, application %L)', pid, usename, application_name) FROM in_the_way WHERE pg_terminate_backend(pid)
