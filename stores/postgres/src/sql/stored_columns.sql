-- The columns that have values on the disk, of a table or a materialized view.
SELECT coalesce(json_agg(json_build_object(
    'name', attname, 'sql_name', quote_ident(attname), 'type_name', format_type(atttypid, atttypmod), 'is_generated', attgenerated <> '') ORDER BY attnum), '[]')
FROM pg_attribute JOIN pg_class AS c ON c.oid = attrelid
WHERE attrelid = to_regclass($1) AND relkind IN ('r', 'm') AND attnum > 0 AND NOT attisdropped AND attgenerated <> 'v'
