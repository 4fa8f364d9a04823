-- The names of the tables $1, and of all that inherit from them, are their partitions or are of their type.
WITH RECURSIVE family (relation) AS (
    SELECT to_regclass(name)::oid FROM unnest($1) AS name
    UNION SELECT member FROM family, LATERAL (
        SELECT inhrelid FROM pg_inherits WHERE inhparent = relation
        UNION ALL
        SELECT typed.oid FROM pg_class AS c JOIN pg_class AS typed ON typed.reloftype = c.reltype WHERE (c.oid, c.relkind) = (relation, 'c')
    ) AS members (member)
)
SELECT relation::regclass FROM family WHERE relation IS NOT NULL
