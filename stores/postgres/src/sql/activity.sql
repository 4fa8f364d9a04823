-- For each of the tables $1, in order: a number that changes with its rows, and its size. NULL if it is missing.
SELECT CASE WHEN c.oid IS NOT NULL THEN json_build_object(
    'version', relfilenode::bigint + pg_stat_get_tuples_inserted(c.oid) + pg_stat_get_tuples_updated(c.oid) + pg_stat_get_tuples_deleted(c.oid),
    'bytes', greatest(relpages, 1)::bigint * current_setting('block_size')::int) END
FROM unnest($1) WITH ORDINALITY AS t (name, place) LEFT JOIN pg_class AS c ON c.oid = to_regclass(name) ORDER BY place
