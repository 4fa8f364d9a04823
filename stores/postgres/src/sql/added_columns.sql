-- The columns of the table $1 that come after its first $2.
SELECT json_build_object('name', quote_ident(attname), 'missing_value', attmissingval::text, 'is_built_in', atttypid < 16384)
FROM pg_attribute WHERE attrelid = $1::regclass AND attnum > $2 AND NOT attisdropped
