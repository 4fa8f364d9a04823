SELECT json_build_object(
    'pid', pid,
    'user', coalesce(usename, ''),
    'application', application_name,
    'client', coalesce(host(client_addr), 'local'),
    'since', coalesce(to_char(xact_start, 'YYYY-MM-DD"T"HH24:MI:SS"Z"'), 'unknown'))
FROM pg_stat_activity
WHERE leader_pid IS NULL AND backend_xid::text = '$1'
