-- Each table that has a replica identity of twinlog's, with the words for the one that it had.
SELECT coalesce(json_agg(json_build_array(relation, CASE
    WHEN original = 'n' THEN 'NOTHING'
    WHEN index.relname IS NOT NULL THEN format('USING INDEX %I', index.relname)
    ELSE 'DEFAULT'
END) ORDER BY relation::text), '[]')
FROM twinlog.altered
JOIN pg_class AS c ON c.oid = relation AND c.relreplident = 'f'
LEFT JOIN (pg_index JOIN pg_class AS index ON index.oid = indexrelid)
    ON indrelid = c.oid AND 'i' || index.relname = original;
