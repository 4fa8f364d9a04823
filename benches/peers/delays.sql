-- The seconds from each of the next :count rows' making until it shows here.
DO $$
DECLARE
    seen bigint := :last;
    delays float8[] := '{}';
    tick record;
BEGIN
    WHILE cardinality(delays) < :count LOOP
        FOR tick IN SELECT * FROM ticks WHERE id > seen ORDER BY id LOOP
            delays := delays || extract(epoch FROM clock_timestamp() - tick.at)::float8;
            seen := tick.id;
        END LOOP;
        PERFORM pg_sleep(0.001);
    END LOOP;
    PERFORM set_config('bench.delays', array_to_string(delays, ','), false);
END $$;
SELECT current_setting('bench.delays')
