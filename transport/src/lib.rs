//! Bytes between two ranks.
