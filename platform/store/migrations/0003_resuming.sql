ALTER TABLE jobs ADD progress REAL; -- from 0 to 1, as last reported by an attempt that has ended
ALTER TABLE jobs ADD stops INTEGER NOT NULL DEFAULT 0;
ALTER TABLE jobs ADD history TEXT; -- what the core keeps of its earlier runs, as JSON
ALTER TABLE jobs ADD released REAL; -- when its last hold ended
ALTER TABLE jobs ADD checksum INTEGER; -- the CRC-32 of `spec`; missing in rows from earlier formats

ALTER TABLE attempts ADD progress REAL; -- the last that it reported, once it has ended
-- The job and attempt that its prefetch queue is named after.
ALTER TABLE attempts RENAME lane_job TO prefetch_job;
ALTER TABLE attempts RENAME lane_attempt TO prefetch_attempt
