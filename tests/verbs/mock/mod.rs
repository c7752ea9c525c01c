//! Hosts like real ones, on the mock of libibverbs. A rank's host is a folder in the layout of sysfs.

#![cfg(not(feature = "rdma-sys"))]

mod direct;
mod hosts;
mod ports;
mod rails;
