-- What is not twinlog's, and would go with its schema. Tables within the schema are listed apart.
SELECT json_build_array(
    ARRAY(SELECT DISTINCT pg_describe_object(d.classid, d.objid, 0)
          FROM pg_depend AS d,
              pg_identify_object(d.refclassid, d.refobjid, 0) AS needed,
              pg_identify_object(d.classid, d.objid, 0) AS needing
          WHERE d.deptype = 'n' AND d.refobjid >= 16384 AND needed.schema = 'twinlog'
              AND needing.identity !~ '(^| )twinlog\.'
              AND NOT (needing.type LIKE '%trigger' AND needing.identity LIKE 'twinlog\_%')),
    ARRAY(SELECT relname FROM pg_class
          WHERE relnamespace = to_regnamespace('twinlog') AND relkind IN ('r', 'p')));
