-- What decides how the database stores and sorts text, as a CREATE DATABASE has it.
SELECT format('ENCODING %L LC_COLLATE %L LC_CTYPE %L ', pg_encoding_to_char(encoding), datcollate, datctype)
    || CASE datlocprovider
        WHEN 'i' THEN format('LOCALE_PROVIDER icu ICU_LOCALE %L', locale) || coalesce(' ICU_RULES ' || quote_literal(rules), '')
        WHEN 'b' THEN format('LOCALE_PROVIDER builtin BUILTIN_LOCALE %L', locale)
        ELSE 'LOCALE_PROVIDER libc'
    END
FROM pg_database AS d, to_jsonb(d) AS fields,
    coalesce(fields ->> 'datlocale', fields ->> 'daticulocale') AS locale, jsonb_extract_path_text(fields, 'daticurules') AS rules
WHERE datname = current_database();
