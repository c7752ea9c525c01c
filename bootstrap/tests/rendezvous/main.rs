//! The rendezvous between ranks that are threads, over loopback TCP and over shared stores.

mod failing;
mod harness;
mod passing;
mod ports;
mod processes;
mod stores;
