//! What a job is in NVIDIA's Dynamic Power Software.
