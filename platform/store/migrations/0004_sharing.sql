ALTER TABLE jobs ADD submitted_by INTEGER; -- the job whose token submitted it

-- A task shares its array's spec until an update makes them differ. Equal specs of one array are stored once.
CREATE TABLE task_specs (
    array INTEGER NOT NULL,
    digest BLOB NOT NULL,
    spec BLOB NOT NULL,
    PRIMARY KEY (array, digest)
);
ALTER TABLE jobs ADD task_spec BLOB; -- its digest in task_specs
CREATE TRIGGER array_deleted AFTER DELETE ON jobs WHEN old.tasks > 0 BEGIN
    DELETE FROM task_specs WHERE array = old.id;
END;

ALTER TABLE attempts ADD limit_changed INTEGER NOT NULL DEFAULT 0; -- if so, its nodes are told again after a restart

-- What was measured, over all the attempt's nodes. These are written when it ends.
ALTER TABLE attempts ADD cpu_seconds REAL;
ALTER TABLE attempts ADD peak_memory INTEGER;
ALTER TABLE attempts ADD gpu_utilization REAL;

ALTER TABLE usage ADD cpu_seconds REAL NOT NULL DEFAULT 0;
ALTER TABLE usage ADD measured_gpu_seconds REAL NOT NULL DEFAULT 0; -- device-seconds whose utilisation is known
ALTER TABLE usage ADD busy_gpu_seconds REAL NOT NULL DEFAULT 0
