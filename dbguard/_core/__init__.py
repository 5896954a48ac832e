"""What every other layer needs: the request's context, policy, time, waiting and errors."""
