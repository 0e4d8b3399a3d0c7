// The models that benchmarks/latent.py gives to TMB: counts on an AR(1) state (0), and logistic
// growth with a random asymptote and midpoint (1).
#include <TMB.hpp>

template <class Type>
Type objective_function<Type>::operator()() {
  DATA_INTEGER(growth);
  DATA_VECTOR(y);
  DATA_VECTOR(age);
  DATA_IVECTOR(tree);
  PARAMETER_VECTOR(theta);
  PARAMETER_VECTOR(u);
  if (growth) {
    int trees = u.size() / 2;
    Type h = dnorm(u, Type(0), Type(1), true).sum();
    for (int i = 0; i < y.size(); i++) {
      Type top = theta(0) + exp(theta(3)) * u(tree(i));
      Type middle = theta(1) + exp(theta(4)) * u(trees + tree(i));
      h += dnorm(y(i), top * invlogit((age(i) - middle) / exp(theta(2))), exp(theta(5)), true);
    }
    return -h;
  }
  Type phi = 2 * invlogit(theta(1)) - 1, sd = exp(theta(2));
  Type h = dnorm(u(0), Type(0), sd / sqrt(1 - phi * phi), true);
  for (int t = 1; t < u.size(); t++) h += dnorm(u(t), phi * u(t - 1), sd, true);
  for (int t = 0; t < u.size(); t++) h += dpois(y(t), exp(theta(0) + u(t)), true);
  return -h;
}
