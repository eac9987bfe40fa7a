"""Operations on stored files: garbage collection, repair, and reruns of finished jobs."""
