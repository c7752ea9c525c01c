//! Meetings of ranks that are threads, over loopback TCP and over shared stores.

mod harness;
mod passing;
