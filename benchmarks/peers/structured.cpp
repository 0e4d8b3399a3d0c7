// A Poisson model with CAR effects of precision (I - rho W) / sd^2, for benchmarks/structured.py.
#include <TMB.hpp>

template <class Type>
Type objective_function<Type>::operator()() {
  DATA_VECTOR(y);
  DATA_VECTOR(x);
  DATA_VECTOR(offset);
  DATA_SPARSE_MATRIX(identity);
  DATA_SPARSE_MATRIX(W);
  DATA_VECTOR(ends);
  PARAMETER_VECTOR(theta);
  PARAMETER_VECTOR(u);
  Type rho = ends(0) + (ends(1) - ends(0)) * invlogit(theta(3));
  Eigen::SparseMatrix<Type> Q = identity - rho * W;
  vector<Type> mean = exp(theta(0) + theta(1) * x + offset + exp(theta(2)) * u);
  return density::GMRF(Q)(u) - dpois(y, mean, true).sum();
}
