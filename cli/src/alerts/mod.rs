//! Tells the administrator of each problem, once as it begins and once as it ends.
