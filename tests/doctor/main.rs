//! `ringway doctor`, on clusters with faults planted in them.

#[path = "../common/mod.rs"]
mod common;
#[path = "../lab/mod.rs"]
mod lab;
#[allow(dead_code, reason = "it needs only the description of hosts")]
#[path = "../verbs/mock/hosts.rs"]
mod verbs;

mod advice;
mod compare;
mod generator;
mod interfaces;
mod job;
mod missing;
mod page;
mod paths;
mod planted;
mod speeds;
