-- The steps of pg_repack, up to its exchange of files: it logs changes by a trigger that is always
-- enabled, copies the table, and empties the log into the copy.
BEGIN;
CREATE TABLE items_log (id bigserial PRIMARY KEY, old_id int, new_row items);
CREATE FUNCTION log_item() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
    INSERT INTO public.items_log (old_id, new_row) VALUES (OLD.id, NEW);
    RETURN NULL;
END $$;
CREATE TRIGGER repack_trigger AFTER INSERT OR UPDATE OR DELETE ON items FOR EACH ROW EXECUTE FUNCTION log_item();
ALTER TABLE items ENABLE ALWAYS TRIGGER repack_trigger;
COMMIT;

CREATE TABLE items_copy AS TABLE items WITH NO DATA;
INSERT INTO items_copy TABLE items;
CREATE UNIQUE INDEX ON items_copy (id);
UPDATE items SET note = 'meanwhile' WHERE id <= 10;
WITH logged AS (DELETE FROM items_log RETURNING *)
UPDATE items_copy SET note = (new_row).note FROM logged WHERE items_copy.id = old_id;

BEGIN;
DROP TRIGGER repack_trigger ON items;
DROP TABLE items_log, items_copy;
COMMIT
