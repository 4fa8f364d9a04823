-- Whether a TRUNCATE of the tables $1 could run a user's code, which would not run as that user.
SELECT to_json(bool_or(NOT twinlog.is_safe_as_owner(relation) OR EXISTS (SELECT FROM pg_trigger
    WHERE tgenabled IN ('A', 'R') AND tgfoid <> 'twinlog.fence_rows'::regproc AND tgrelid = relation)))
FROM unnest($1::regclass[]) AS relation
