-- Code that needs the database's own search path and time zone. The index comes before the rows,
-- since PostgreSQL 17 and later build an index under a search path of their own.
CREATE TABLE names (
    id int PRIMARY KEY,
    name text CHECK (public.plain(name) <> ''),
    seen timestamptz DEFAULT '2020-01-01 20:00+00',
    local_day date GENERATED ALWAYS AS (public.day_of(seen)) STORED
);
CREATE INDEX ON names (public.plain(name));
INSERT INTO names VALUES (1, 'Crème'), (2, 'Brûlée');

-- Rows that are older than a rule which they break.
CREATE TABLE counts (id int PRIMARY KEY, n int);
INSERT INTO counts VALUES (1, -1), (2, 2), (3, 3);
ALTER TABLE counts ADD CHECK (n > 0) NOT VALID;

CREATE DOMAIN amount AS int;
CREATE TABLE amounts (id int PRIMARY KEY, n amount);
INSERT INTO amounts VALUES (1, -1), (2, 2), (3, 3);
ALTER DOMAIN amount ADD CHECK (VALUE > 0) NOT VALID;

CREATE TABLE customers (id int PRIMARY KEY);
CREATE TABLE orders (id int PRIMARY KEY, customer int REFERENCES customers);
INSERT INTO customers VALUES (1);
INSERT INTO orders VALUES (2, 1), (3, 1);
ALTER TABLE orders DISABLE TRIGGER ALL;
INSERT INTO orders VALUES (1, 404);
ALTER TABLE orders ENABLE TRIGGER ALL
