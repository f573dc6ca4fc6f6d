-- From this format on, a task that was updated on its own has a `spec` of its own.
ALTER TABLE jobs ADD submitted_by INTEGER; -- the job whose token submitted it

-- What was measured, over all the attempt's nodes. These are written when it ends.
ALTER TABLE attempts ADD cpu_seconds REAL;
ALTER TABLE attempts ADD peak_memory INTEGER;
ALTER TABLE attempts ADD gpu_utilization REAL;

ALTER TABLE usage ADD cpu_seconds REAL NOT NULL DEFAULT 0;
ALTER TABLE usage ADD measured_gpu_seconds REAL NOT NULL DEFAULT 0; -- device-seconds whose utilisation is known
ALTER TABLE usage ADD busy_gpu_seconds REAL NOT NULL DEFAULT 0
