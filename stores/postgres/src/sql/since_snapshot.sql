-- What has happened to the table $1 since the transaction's snapshot, in which its name is $2. The catalogs'
-- rows are those of the snapshot, while these functions look at the present.
SELECT json_build_object(
    'has_new_file', relfilenode <> pg_relation_filenode(oid),
    'is_renamed', to_regclass($2) <> oid OR EXISTS (
        SELECT FROM pg_attribute WHERE attrelid = $1 AND attnum > 0 AND NOT attisdropped AND attname::text
            IS DISTINCT FROM (pg_identify_object_as_address('pg_class'::regclass, attrelid, attnum)).object_names[3]))
FROM pg_class WHERE oid = $1
