//! The client of NVIDIA's Dynamic Power Software.
