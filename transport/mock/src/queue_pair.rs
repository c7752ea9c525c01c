//! Making queue pairs as each provider does, and posting requests to them.

use std::ffi::c_int;
use std::sync::Arc;

use crate::completions::Cq;
use crate::device::Context;
use crate::wire::{Pair, Request, Running};
use crate::{Object, abi, refuse};

type Qp = Object<abi::Qp, Running>;

/// Changes the capabilities that were asked for to those that `provider` grants, or returns false if it refuses.
fn grant(provider: &str, cap: &mut abi::QpCap) -> bool {
    match provider {
        // It rounds up to a whole request.
        "mlx5" => cap.max_inline_data = (cap.max_inline_data + 36).next_multiple_of(64) - 36,
        // The kernel's rdmavt accepts any size.
        "hfi1" => cap.max_inline_data = 0,
        "hns" => cap.max_inline_data = cap.max_inline_data.min(32),
        "irdma" => return cap.max_inline_data <= 101,
        "shallow" => cap.max_recv_wr = cap.max_recv_wr.min(16),
        _ => panic!("there is no provider {provider:?}"),
    }
    true
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_create_qp(
    domain: *mut abi::Pd,
    init: &mut abi::QpInitAttr,
) -> *mut abi::Qp {
    // SAFETY: both are alive.
    let (adapter, queue) = unsafe { (Context::state(domain.cast()), Cq::state(init.send_cq)) };
    if !grant(&adapter.read("provider"), &mut init.cap) {
        return refuse(libc::EINVAL);
    }
    let running = Pair::start(Arc::clone(adapter), Arc::clone(queue), abi::QpCap { ..init.cap });
    let (number, raw) = (running.pair.number, Qp::create(running));
    // SAFETY: it has just been made.
    unsafe { (*raw).qp_num = number };
    raw
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_modify_qp(raw: *mut abi::Qp, attr: &abi::QpAttr, _: c_int) -> c_int {
    // SAFETY: it is alive.
    let pair = &unsafe { Qp::state(raw) }.pair;
    let (state, address) = (&mut *pair.state.lock(), &attr.ah_attr);
    match attr.qp_state {
        abi::QPS_INIT => state.pkey_index = attr.pkey_index,
        abi::QPS_RTR => {
            (state.peer, state.their_psn) = (attr.dest_qp_num, attr.rq_psn);
            (state.dlid, state.dgid) = (address.dlid, address.grh.dgid.0);
            (state.sgid, state.priority) =
                (pair.adapter.gid(address.grh.sgid_index), (address.grh.traffic_class, address.sl));
        }
        _ => {
            (state.psn, state.timeout, state.retries) = (attr.sq_psn, attr.timeout, attr.retry_cnt);
            let ((tc, sl), pkey) = (state.priority, state.pkey_index);
            let abi::QpAttr { timeout, retry_cnt: retries, .. } = attr;
            pair.adapter.log(
                "connect",
                format_args!("tc={tc} sl={sl} timeout={timeout} retries={retries} pkey={pkey}"),
            );
        }
    }
    0
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_destroy_qp(raw: *mut abi::Qp) -> c_int {
    // SAFETY: it is alive.
    unsafe { Qp::destroy(raw) }.stop();
    0
}

pub(crate) unsafe extern "C" fn post_recv(
    raw: *mut abi::Qp,
    request: *mut abi::RecvWr,
    _: *mut *mut abi::RecvWr,
) -> c_int {
    // SAFETY: both are alive.
    let (pair, id) = unsafe { (&Qp::state(raw).pair, (*request).wr_id) };
    let receives = &mut pair.state.lock().receives;
    if receives.len() == pair.cap.max_recv_wr as usize {
        return libc::ENOMEM;
    }
    receives.push_back(id);
    0
}

pub(crate) unsafe extern "C" fn post_send(
    raw: *mut abi::Qp,
    request: *mut abi::SendWr,
    _: *mut *mut abi::SendWr,
) -> c_int {
    // SAFETY: both are alive, and so is the request's one entry, if it has one.
    let (pair, request, entry) = unsafe {
        let entry = (*request).sg_list.as_ref().filter(|_| (*request).num_sge == 1);
        (&Qp::state(raw).pair, &*request, entry)
    };
    let (start, len, local_key) =
        entry.map_or((0, 0, 0), |it| (it.addr as usize, it.length as usize, it.lkey));
    let inline = match request.send_flags & abi::SEND_INLINE {
        _ if len == 0 => Some(Vec::new()),
        0 => None,
        _ if len > pair.cap.max_inline_data as usize => return libc::EINVAL,
        // SAFETY: inline bytes can be read during the call.
        _ => Some(unsafe { std::slice::from_raw_parts(start as *const u8, len) }.to_vec()),
    };
    let &abi::SendWr {
        wr_id: id, remote_addr: address, rkey: remote_key, imm_data: immediate, ..
    } = request;
    let is_signalled = request.send_flags & abi::SEND_SIGNALED != 0;
    let request = Request {
        id,
        bytes: start..start + len,
        local_key,
        inline,
        address,
        remote_key,
        immediate,
        is_signalled,
    };
    if pair.post(request) { 0 } else { libc::ENOMEM }
}
