CREATE TABLE parent (id int);
CREATE TABLE child (card text, PRIMARY KEY (id)) INHERITS (parent);
ALTER TABLE parent ADD note text;
INSERT INTO child (id, card, note) VALUES (1, 'CARD', 'NOTE');
CREATE TABLE cards (id int PRIMARY KEY, card text, note text);
INSERT INTO cards VALUES (1, 'CARD', 'NOTE');

CREATE TABLE prices (id int PRIMARY KEY, amount int UNIQUE);
INSERT INTO prices SELECT n, n * 10 FROM generate_series(1, 20) AS n;
CREATE MATERIALIZED VIEW price_list AS TABLE prices;

CREATE SEQUENCE tickets;
SELECT setval('tickets', 100);
CREATE EXTENSION hstore VERSION '1.4';
CREATE FUNCTION watch() RETURNS event_trigger LANGUAGE plpgsql AS 'BEGIN END';
CREATE EVENT TRIGGER watcher ON sql_drop EXECUTE FUNCTION watch();

CREATE ROLE web;
CREATE ROLE payroll;
REVOKE ALL ON DATABASE shop FROM PUBLIC;
ALTER DATABASE shop SET TimeZone = 'Asia/Tokyo'
