-- The names of the tables $1, and of all that inherit from them or are their partitions.
WITH RECURSIVE family (relation) AS (
    SELECT to_regclass(name)::oid FROM unnest($1) AS name
    UNION SELECT inhrelid FROM pg_inherits JOIN family ON inhparent = relation
)
SELECT relation::regclass FROM family WHERE relation IS NOT NULL
