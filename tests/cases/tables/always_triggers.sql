-- Each leaves a trace that would differ from the primary's if it fired on the backup.
CREATE TABLE traces (id serial PRIMARY KEY, what text);
CREATE FUNCTION trace() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
    INSERT INTO public.traces (what) VALUES (TG_NAME);
    RETURN NULL;
END $$;
CREATE FUNCTION mark() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
    NEW.note = NEW.note || '!';
    RETURN NEW;
END $$;

CREATE TABLE watched (id int PRIMARY KEY, note text);
CREATE TRIGGER marks BEFORE INSERT OR UPDATE ON watched FOR EACH ROW EXECUTE FUNCTION mark();
CREATE TRIGGER each_row AFTER INSERT OR UPDATE OR DELETE ON watched FOR EACH ROW EXECUTE FUNCTION trace();
CREATE TRIGGER each_statement AFTER INSERT OR TRUNCATE ON watched EXECUTE FUNCTION trace();
CREATE TRIGGER on_replicas AFTER INSERT ON watched FOR EACH ROW EXECUTE FUNCTION trace();
CREATE RULE each_update AS ON UPDATE TO watched DO ALSO INSERT INTO traces (what) VALUES ('each_update');
CREATE RULE no_deletes AS ON DELETE TO watched DO INSTEAD NOTHING;
ALTER TABLE watched ENABLE ALWAYS TRIGGER marks, ENABLE ALWAYS TRIGGER each_row, ENABLE ALWAYS TRIGGER each_statement,
    ENABLE REPLICA TRIGGER on_replicas, ENABLE ALWAYS RULE each_update, ENABLE REPLICA RULE no_deletes;
INSERT INTO watched VALUES (1, 'early')
