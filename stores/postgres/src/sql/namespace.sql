-- Every table, with twinlog's publications that have it, oldest membership first. A table that is
-- dropped from one and added again has a new token.
WITH published AS (
    SELECT member.relid, json_agg(json_build_array(pubname, token) ORDER BY token) AS list
    FROM pg_publication AS p
    CROSS JOIN LATERAL (SELECT DISTINCT relid FROM pg_get_publication_tables(pubname::text)) AS member
    CROSS JOIN LATERAL (
        SELECT max(oid)::bigint FROM (
            SELECT oid FROM pg_publication_rel WHERE (prrelid, prpubid) = (member.relid, p.oid)
            UNION ALL
            SELECT r.oid FROM pg_partition_ancestors(member.relid) AS a
            JOIN pg_publication_rel AS r ON (prrelid, prpubid) = (a.relid, p.oid)
            UNION ALL
            SELECT oid FROM pg_publication_namespace WHERE pnpubid = p.oid
            UNION ALL
            SELECT p.oid
        ) AS reasons
    ) AS latest (token)
    WHERE pubname LIKE 'twinlog\_%'
    GROUP BY member.relid
)
SELECT coalesce(json_agg(json_build_object(
    'id', t.relid::bigint,
    'name', n.nspname || '.' || c.relname,
    'partition_of', CASE WHEN c.relispartition THEN twinlog.partition_of(t.relid) ELSE '{}' END,
    'sql_name', format('%I.%I', n.nspname, c.relname),
    'is_publishable', t.is_publishable,
    'lacks_identity', t.lacks_identity,
    'is_known', known.relid IS NOT NULL,
    'is_suspended', known.is_suspended IS TRUE,
    'born', CASE WHEN born_in IS NOT NULL THEN json_build_array(born_in, born_token::bigint) END,
    'last_group', known.group_name,
    'publications', coalesce(published.list, '[]')
) ORDER BY n.nspname, c.relname), '[]')
FROM twinlog.tables() AS t
JOIN pg_class AS c ON c.oid = t.relid
JOIN pg_namespace AS n ON n.oid = c.relnamespace
LEFT JOIN twinlog.known ON known.relid = t.relid
LEFT JOIN published ON published.relid = t.relid;
