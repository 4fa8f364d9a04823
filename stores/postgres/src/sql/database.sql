-- The encoding, the owner, and all that follows the name in a CREATE DATABASE.
SELECT json_build_array(pg_encoding_to_char(encoding), datdba::regrole,
    format('TEMPLATE template0 OWNER %s ENCODING %L LC_COLLATE %L LC_CTYPE %L ',
        datdba::regrole, pg_encoding_to_char(encoding), datcollate, datctype)
    || CASE datlocprovider
        WHEN 'i' THEN format('LOCALE_PROVIDER icu ICU_LOCALE %L', locale)
        WHEN 'b' THEN format('LOCALE_PROVIDER builtin BUILTIN_LOCALE %L', locale)
        ELSE 'LOCALE_PROVIDER libc'
    END)
FROM pg_database AS d,
    coalesce(to_jsonb(d) ->> 'datlocale', to_jsonb(d) ->> 'daticulocale') AS locale
WHERE datname = current_database();
