ALTER TABLE jobs ADD progress REAL; -- from 0 to 1, as last reported by an attempt that has ended
ALTER TABLE jobs ADD stops INTEGER NOT NULL DEFAULT 0;
ALTER TABLE jobs ADD history TEXT; -- what the core keeps of its earlier runs, as JSON
ALTER TABLE jobs ADD released REAL; -- when its last hold ended
ALTER TABLE jobs ADD checksum INTEGER; -- the CRC-32 of `spec`; missing in rows from earlier formats

-- These three are written when the attempt ends.
ALTER TABLE attempts ADD progress REAL;
ALTER TABLE attempts ADD reports INTEGER NOT NULL DEFAULT 0;
ALTER TABLE attempts ADD restart REAL; -- seconds before its work went on, if it was resumed
-- The job and attempt that its prefetch queue is named after.
ALTER TABLE attempts RENAME lane_job TO prefetch_job;
ALTER TABLE attempts RENAME lane_attempt TO prefetch_attempt
