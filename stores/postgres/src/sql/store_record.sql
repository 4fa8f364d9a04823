-- Records how far one worker of a group has got.
INSERT INTO information_schema.twinlog_applied VALUES ($1, $2, $3, '$4', '$5', $6, $7, clock_timestamp(), $8)
ON CONFLICT (group_name, worker) DO UPDATE SET (workers, share, level, needed_after, entry, updated_at, taken) =
    (excluded.workers, excluded.share, excluded.level, excluded.needed_after, excluded.entry, excluded.updated_at, excluded.taken);
