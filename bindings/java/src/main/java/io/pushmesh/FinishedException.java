package io.pushmesh;

/** No more requests will come: every worker has left, or the server has drained. */
public final class FinishedException extends ClosedException {
  private static final long serialVersionUID = 1L;

  FinishedException(String message, Peer peer) {
    super(message, peer);
  }
}
