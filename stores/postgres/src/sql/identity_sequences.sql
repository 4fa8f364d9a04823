-- pg_dump leaves out the type of an identity column's sequence, which need not be the column's.
SELECT coalesce(string_agg(format('ALTER SEQUENCE %s AS %s MINVALUE %s MAXVALUE %s;',
    seqrelid::regclass, seqtypid::regtype, seqmin, seqmax), E'\n' ORDER BY seqrelid::regclass::text), '')
FROM pg_sequence
JOIN pg_depend ON (classid, objid, deptype) = ('pg_class'::regclass, seqrelid, 'i')
JOIN pg_attribute ON (attrelid, attnum) = (refobjid, refobjsubid)
WHERE atttypid <> seqtypid AND seqrelid IN (SELECT twinlog.relations('{S}'));
