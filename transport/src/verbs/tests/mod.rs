//! Tests that need no adapter.

mod credit;
mod filters;
mod routes;
mod tables;
