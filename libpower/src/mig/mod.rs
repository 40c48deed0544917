//! Partitioning GPUs with MIG.
