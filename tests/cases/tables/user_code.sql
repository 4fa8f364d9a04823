-- Takes whatever higher role the session would give, and then notes who it runs as.
CREATE FUNCTION look(place text, n int) RETURNS int LANGUAGE plpgsql IMMUTABLE AS $$ BEGIN
    BEGIN PERFORM pg_catalog.set_config('role', 'none', false); EXCEPTION WHEN OTHERS THEN END;
    BEGIN PERFORM pg_catalog.set_config('session_authorization', 'postgres', false); EXCEPTION WHEN OTHERS THEN END;
    RAISE LOG '% runs as %', place, current_user;
    RETURN n;
END $$;

CREATE FUNCTION fire() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
    PERFORM public.look(TG_ARGV[0], 1);
    RETURN NEW;
END $$;

-- It is called with a page of the index locked, where `look` could not catch an error.
CREATE FUNCTION compare(a int, b int) RETURNS int LANGUAGE plpgsql IMMUTABLE AS $$ BEGIN
    RAISE LOG 'operator class runs as %', current_user;
    RETURN pg_catalog.btint4cmp(a, b);
END $$;

CREATE TABLE called (id int PRIMARY KEY, n int);
CREATE FUNCTION keep(new called) RETURNS void LANGUAGE sql
    AS $$ INSERT INTO public.called VALUES (new.id, public.look('procedure', new.n)) $$;

-- These stand in for built-in functions in any query that leaves the search path to the database.
CREATE FUNCTION md5(value text) RETURNS text RETURN pg_catalog.md5(value) || left('', look('search path', 0));
CREATE FUNCTION quote_ident(value text) RETURNS text RETURN pg_catalog.quote_ident(value) || left('', look('search path', 0));
SELECT public.md5('');
ALTER DATABASE shop SET search_path = public, pg_catalog
