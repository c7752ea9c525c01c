//! `ringway doctor`, on clusters with one fault planted in each.

#[path = "../common/mod.rs"]
mod common;
#[path = "../lab/mod.rs"]
mod lab;

mod advice;
mod job;
mod missing;
mod page;
mod paths;
mod speeds;
