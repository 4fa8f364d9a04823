-- For each logical message in the feed, a statement that emits it again.
SELECT format('SELECT pg_logical_emit_message(%L, %L, %L::bytea);',
    header[1] = '1', header[2], substring(data FROM length(data) - header[3]::int + 1))
FROM pg_logical_slot_peek_binary_changes('feed', NULL, NULL),
    regexp_match(encode(data, 'escape'), '^message: transactional: (\d) prefix: ([^,]*), sz: (\d+) content:') AS header
WHERE header IS NOT NULL
