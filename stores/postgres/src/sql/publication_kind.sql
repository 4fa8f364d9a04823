-- Whether the publication $1 journals every change, only lists its tables, or does neither.
SELECT CASE
    WHEN pubinsert AND pubupdate AND pubdelete AND pubtruncate AND NOT pubviaroot
        AND coalesce(to_jsonb(p) ->> 'pubgencols', 's') = 's' THEN 'journals'
    WHEN NOT (pubinsert OR pubupdate OR pubdelete OR pubtruncate) THEN 'lists'
    ELSE 'other' END
FROM pg_publication AS p WHERE pubname = $1
