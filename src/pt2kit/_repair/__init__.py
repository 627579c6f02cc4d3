"""From a faulty model to a right program, by fixes that live only as long as one export."""
