//! Brings a node's GPUs in line with its record.
