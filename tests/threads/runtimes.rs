//! Groups under an async runtime. One thread serves all ranks, so a call that blocked would never end.

use ringway::Op;

use crate::common::threads::{config, local};
use crate::common::{MIB, words};

#[tokio::test]
async fn one_thread_builds_splits_shrinks_and_closes_two_ranks() -> ringway::Result<()> {
    let folder = tempfile::tempdir().unwrap();
    let rendezvous = format!("file://{}", folder.path().display());
    let build =
        |rank| config().rank(rank, 2).rendezvous(&rendezvous).interfaces("lo").build_async();
    let (first, second) = tokio::try_join!(build(0), build(1))?;

    // The two ranks await their splits in opposite orders.
    let [[a0, b0], [a1, b1]] = [&first, &second]
        .map(|group| [0, 1].map(|key| group.split_async(0, key * (1 - group.rank()))));
    let (a0, b0, b1, a1) = (a0.await?, b0.await?, b1.await?, a1.await?);
    assert_eq!([a0.rank(), a1.rank(), b0.rank(), b1.rank()], [0, 1, 1, 0]);
    let sum = |group: &ringway::Group, value: u8| group.start().all_reduce([value], Op::Sum);
    assert_eq!(
        tokio::try_join!(sum(&a0, 1), sum(&b0, 10), sum(&b1, 20), sum(&a1, 2))?,
        ([3], [30], [30], [3])
    );

    let (first, second) = tokio::try_join!(first.shrink_async(), second.shrink_async())?;
    assert_eq!(tokio::try_join!(sum(&first.group, 1), sum(&second.group, 1))?, ([2], [2]));
    first.group.start().send(words(0, MIB, 0), 1, 0).detach();
    let closing = first.group.close_async();
    assert!(second.group.start().recv_vec::<u32>(0, 0).await?.0 == words(0, MIB, 0));
    closing.await
}

#[tokio::test]
async fn dropping_a_group_does_not_block_and_still_delivers() -> ringway::Result<()> {
    let [sender, receiver] = <[_; 2]>::try_from(local(2)).unwrap();
    sender.start().send(words(0, MIB, 0), 1, 0).detach();
    drop(sender);
    assert!(receiver.start().recv_vec::<u32>(0, 0).await?.0 == words(0, MIB, 0));
    Ok(())
}

#[tokio::test]
async fn closing_waits_for_a_split_but_not_for_an_unrelated_group_that_was_dropped()
-> ringway::Result<()> {
    let [first, second] = <[_; 2]>::try_from(local(2)).unwrap();
    let (dropped, receiver) = (first.subgroup(&[0, 1])?, second.subgroup(&[0, 1])?);
    dropped.start().send(words(0, MIB, 0), 1, 0).detach();
    drop(dropped);
    let (ours, closing) = (first.split_async(0, 0), first.close_async());
    let theirs = second.split_async(0, 0).await?;
    let (ours, ()) = tokio::try_join!(ours, closing)?;
    tokio::try_join!(ours.start().barrier(), theirs.start().barrier())?;
    assert!(receiver.start().recv_vec::<u32>(0, 0).await?.0 == words(0, MIB, 0));
    Ok(())
}
