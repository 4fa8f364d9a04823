-- The function or procedure $1, and the row type of the table $2 whose changes it takes.
SELECT json_build_object(
    'function', format('%s.%I', pronamespace::regnamespace, proname),
    'owner', pg_get_userbyid(proowner), 'owner_oid', proowner::bigint, 'is_procedure', prokind = 'p',
    'argument_types', ARRAY(SELECT format_type(t, -1) FROM unnest(proargtypes) AS t),
    'row_type', format_type(c.reltype, -1),
    'fields', ARRAY(SELECT quote_ident(attname) FROM pg_attribute
        WHERE attrelid = c.oid AND attnum > 0 AND NOT attisdropped ORDER BY attnum))
FROM pg_proc AS p, pg_class AS c WHERE p.oid = $1 AND c.oid = $2::regclass
